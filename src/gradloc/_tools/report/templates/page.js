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

  // Sets a menu to the address's choice, or to its default if it has no such option.
  function choose(id, wanted, otherwise) {
    const menu = byId(id);
    menu.value = [...menu.options].some(({ value }) => value === wanted) ? wanted : otherwise;
    return menu.value;
  }

  function drawRun(state) {
    if (byId("metric")) {
      const linked = Object.keys(run.loggedAs).find((each) => run.loggedAs[each] === state.metric);
      const key = choose("metric", linked ?? state.metric, byId("metric").options[0].value);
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
    if (!run.spikes.length) return;
    spikeList.draw(run, state, choice);
    byId("absent").hidden = byId("elsewhere").hidden = true;
    if (!content) return spikeView.showNone();
    const token = spikeView.show(run, choice.opened, content, choice.place);
    const step = String(run.spikes[choice.opened].address.step);
    byId("absent").hidden = (state.step ?? step) === step;
    byId("absent").textContent = `No spike of step ${state.step} is listed here. This one is of step ${step}.`;
    byId("elsewhere").hidden = !choice.place || all(".blamed").some((each) => Number(each.dataset.place) === choice.place);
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

  async function download(name) {
    const file = new Blob([await unpack(`table-${name}`).arrayBuffer()], { type: "text/csv" });
    Object.assign(make("a"), { href: URL.createObjectURL(file), download: `${name}.csv` }).click();
  }

  if (byId("facet")) {
    const keys = new Set(run.profiles.all.flatMap(({ facets }) => Object.keys(facets)));
    keys.forEach((key) => byId("facet").add(new Option(run.facets[key]?.[0] ?? key, key)));
  }
  const linked = address.read().step !== undefined;
  history.scrollRestoration = linked ? "manual" : "auto";
  await draw(linked && "center");

  if (run.spikes.length) spikeList.listen(run, go);
  if (charts.isCrowded(run)) byId("timeline").on("plotly_relayout", () => charts.timeline(byId("timeline"), run));
  for (const [id, name] of [["metric", "metric"], ["facet", "facet"], ["profile-step", "profile"]]) {
    byId(id)?.addEventListener("change", ({ target }) => go({ [name]: target.value }));
  }
  byId("profile-chart")?.on("plotly_click", ({ points }) => go({ profile: points[0].x }));
  addEventListener("click", ({ target }) => {
    if (target.matches(".copy")) copy(target);
    if (target.matches("[data-table]")) download(target.dataset.table);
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
