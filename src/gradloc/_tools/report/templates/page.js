// Draws the page from its address, at first and after every change.
"use strict";

(async () => {
  const [run, plotly] = await Promise.all([unpack("run").json(), unpack("plotly").text()]);
  document.head.append(make("script", plotly));
  const drawn = new Map();
  let turn = 0;

  // Runs `draw` unless this part of the page shows `choice` already.
  function update(part, choice, draw) {
    if (drawn.get(part) !== choice) draw();
    drawn.set(part, choice);
  }

  // All that the address names and this page lacks, each as a sentence.
  function missing(state, { opened }) {
    const offers = (id, value) => [...(byId(id)?.options ?? [])].some((option) => option.value === value);
    const { address: own, items } = run.spikes[opened] ?? {};
    const isOpen = String(own?.step) === state.step;
    const partOfStep = (key) => (value) => !isOpen || own[key] === Number(value);
    const recurs = (kind) => (value) => run.recurring[kind].some(({ key }) => key === value);
    const has = {
      step: [() => isOpen, "spike of step"],
      epoch: [partOfStep("epoch"), "spike in that step's epoch"],
      mini: [partOfStep("mini"), "spike in that step's mini-batch"],
      repeat: [partOfStep("repeat"), "record of that step with the number"],
      item: [(value) => !own || (Number.isInteger(Number(value)) && value >= 0 && value < Math.max(items, 1)), "culprit in that spike with the number"],
      metric: [(value) => offers("metric", metricIn(value)), "metric"],
      profile: [(value) => offers("profile-step", value), "profile of step"],
      facet: [(value) => offers("facet", value), "facet"],
      verdict: [(value) => offers("verdict", value), "spike with the verdict"],
      cause: [(value) => offers("cause", value), "spike with the cause"],
      at: [(value) => run.responses.steps.length && Number.isFinite(Number(value)), "responses around step"],
      ...Object.fromEntries(["token", "sample", "layer", "rank"].map((kind) => [kind, [recurs(kind), `recurring ${kind}`]])),
    };
    return Object.entries(state).flatMap(([key, value]) => {
      if (!Object.hasOwn(has, key)) return [`This page has nothing called “${key}”.`];
      return has[key][0](value) ? [] : [`This page lists no ${has[key][1]} ${value}.`];
    });
  }

  // A link may name a metric as GradLoc logs it.
  const metricIn = (name) => Object.keys(run.loggedAs).find((each) => run.loggedAs[each] === name) ?? name;

  // Sets a menu to the address's choice, or to its default if it has no such option.
  function choose(id, wanted, otherwise) {
    const menu = byId(id);
    menu.value = [...menu.options].some(({ value }) => value === wanted) ? wanted : otherwise;
    return menu.value;
  }

  function drawRun(state) {
    if (byId("metric")) {
      const key = choose("metric", metricIn(state.metric), byId("metric").options[0].value);
      const meaning = run.metrics[key][1];
      byId("metric-meaning").textContent = `${run.loggedAs[key] ?? key}${meaning && `: ${meaning}`}`;
      update("metric", key, () => charts.metric(byId("metric-chart"), run, key));
    }
    if (!run.profiles) return;
    const step = Number(choose("profile-step", state.profile, run.profiles.step));
    const profile = run.profiles.all.find((each) => each.step === step);
    update("profile", step, () => profileView.draw(byId("profile").querySelector(".profile"), profile, run.facets));
    if (!byId("facet")) return;
    const facet = choose("facet", state.facet, run.profiles.facet);
    update("facet", `${facet} ${step}`, () => charts.shares(byId("profile-chart"), run, facet, step));
  }

  // `sight` is where in the window to bring the spike's token: "center", "nearest", or nowhere.
  async function draw(sight) {
    const mine = ++turn;
    const state = address.read();
    const choice = run.spikes.length ? spikeList.select(run, state) : {};
    const content = choice.opened === undefined ? null : await spikeView.load(run, choice.opened);
    if (mine !== turn) return;
    if (byId("timeline")) {
      update("timeline", true, () => charts.timeline(byId("timeline"), run));
      charts.ring(byId("timeline"), run, choice.opened);
    }
    drawRun(state);
    byId("missing").textContent = missing(state, choice).join(" ");
    byId("missing").hidden = !byId("missing").textContent;
    if (byId("at")) await responseView.draw(run, Number.isFinite(Number(state.at)) ? Number(state.at) : undefined);
    if (mine !== turn) return;
    if (!run.spikes.length) return;
    spikeList.draw(run, state, choice);
    byId("elsewhere").hidden = true;
    if (!content) return spikeView.showNone();
    const token = spikeView.show(run, choice.opened, content, choice.place);
    byId("elsewhere").hidden = !(choice.place > 0 && choice.place < run.spikes[choice.opened].items) || all(".blamed").some((each) => Number(each.dataset.place) === choice.place);
    if (sight) token.scrollIntoView({ block: sight });
  }

  function go(changes, sight) {
    const next = address.with(changes);
    if (next !== location.hash) history.pushState(null, "", next);
    return draw(sight);
  }

  async function copy(button) {
    const code = button.previousElementSibling;
    all(".copy").forEach((each) => (each.textContent = "Copy"));
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      // Browsers offer no clipboard to a page served over plain HTTP.
      getSelection().selectAllChildren(code);
      button.textContent = "Selected: copy it yourself";
    }
    setTimeout(() => (button.textContent = "Copy"), 3000);
  }

  async function download({ run: number, table, file: name }) {
    const file = new Blob([await unpack(`table-${number}-${table}`).arrayBuffer()], { type: "text/csv" });
    Object.assign(make("a"), { href: URL.createObjectURL(file), download: name }).click();
  }

  if (byId("facet")) {
    const keys = new Set(run.profiles.all.flatMap(({ facets }) => Object.keys(facets)));
    keys.forEach((key) => byId("facet").add(new Option(run.facets[key]?.[0] ?? key, key)));
  }
  const linked = address.read().step !== undefined;
  history.scrollRestoration = linked ? "manual" : "auto";
  await draw(linked && "center");
  if (!linked && address.read().metric) byId("one-metric")?.scrollIntoView({ block: "center" });

  if (run.spikes.length) spikeList.listen(run, go);
  if (charts.isCrowded(run)) byId("timeline").on("plotly_relayout", () => charts.timeline(byId("timeline"), run));
  for (const [id, name] of [["metric", "metric"], ["facet", "facet"], ["profile-step", "profile"]]) {
    byId(id)?.addEventListener("change", ({ target }) => go({ [name]: target.value }));
  }
  byId("profile-chart")?.on("plotly_click", ({ points }) => go({ profile: points[0].x }));
  if (byId("at")) responseView.listen(go);
  addEventListener("click", (event) => {
    const { target } = event;
    if (target.matches(".curve")) {
      event.preventDefault();
      go({ metric: target.dataset.metric }).then(() => byId("one-metric").scrollIntoView({ block: "center" }));
    }
    if (target.matches(".copy")) copy(target);
    if (target.matches("[data-table]")) download(target.dataset);
  });
  addEventListener("hashchange", ({ oldURL, newURL }) => {
    const spikeIn = (url) => ["step", "epoch", "mini", "repeat", "item"].map((key) => new URLSearchParams(url.split("#")[1]).get(key)).join();
    draw(address.read().step !== undefined && spikeIn(oldURL) !== spikeIn(newURL) && "center");
  });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
    drawn.clear();
    draw();
  });
  document.body.dataset.ready = "true";
})();
