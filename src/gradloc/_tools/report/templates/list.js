// The list of spikes with its filters, and what recurs in them.
"use strict";

const spikeList = (() => {
  const RECURRING = ["token", "sample", "layer", "rank"];
  const FILTERS = ["verdict", "cause", ...RECURRING];
  const FIRST_ENTRIES = 8;
  const ROW_HEIGHT = 56;
  const ROWS_AROUND = 60;
  const list = byId("spikes");
  const noFilter = Object.fromEntries(FILTERS.map((name) => [name, null]));
  const noSpike = { step: null, epoch: null, mini: null, repeat: null, item: null };
  let listed = { key: null, shown: [], rows: new Map() };

  // The recurring entries that the address names. One that this page lacks matches no spike.
  function entriesIn(run, state) {
    const named = [...RECURRING, "cause"].filter((kind) => state[kind]);
    return named.flatMap((kind) => {
      const entry = run.recurring[kind].find(({ key }) => key === state[kind]);
      return entry || kind !== "cause" ? [{ kind, label: state[kind], places: {}, ...entry }] : [];
    });
  }

  // The indices that pass the filters, the one to open, and which blamed thing to open in it.
  function select(run, state) {
    const entries = entriesIn(run, state);
    const named = ({ address: own }) =>
      String(own.step) === state.step && ["epoch", "mini", "repeat"].every((key) => own[key] === Number(state[key] ?? 0));
    const passes = (spike, index) =>
      (!state.verdict || spike.verdict === state.verdict) &&
      (!state.cause || spike.causes.includes(state.cause)) &&
      entries.every(({ kind, places }) => kind === "cause" || index in places);
    const shown = run.spikes.flatMap((spike, index) => (passes(spike, index) ? [index] : []));
    const first = (test) => shown.find((index) => test(run.spikes[index]));
    const onset = run.runs[run.main].onset ?? 0;
    const filtered = FILTERS.some((name) => state[name]);
    const opened =
      first(named) ??
      first((spike) => String(spike.address.step) === state.step) ??
      first((spike) => !spike.abandoned && (filtered || spike.address.step >= onset)) ??
      shown[0];
    return { shown, opened, place: Number(state.item ?? entries[0]?.places[opened] ?? 0), entries };
  }

  function row(spike, index) {
    const { step, epoch, mini } = spike.address;
    const link = make("a", "", spike.abandoned ? "abandoned" : "");
    Object.assign(link, { id: `row-${index}`, tabIndex: -1, title: `Step ${step}, epoch ${epoch}, mini-batch ${mini}` });
    link.setAttribute("role", "option");
    link.dataset.index = index;
    const when = make("span");
    when.append(make("b", `Step ${step}`), make("span", spike.abandoned ? " abandoned" : ` ${epoch}/${mini}`, "muted"));
    link.append(when, make("span", spike.norm, "number"), make("span", spike.why, "muted"), make("code", spike.blamed));
    return link;
  }

  // Thousands of rows are slow to lay out, so each is made only when the list is scrolled near to it.
  function fill(run, place = Math.floor(list.scrollTop / ROW_HEIGHT)) {
    const { shown, rows } = listed;
    const [sheet, end] = [list.firstChild, Math.min(place + ROWS_AROUND, shown.length)];
    for (let at = Math.max(place - ROWS_AROUND, 0); at < end; at++) {
      if (rows.has(at)) continue;
      const link = row(run.spikes[shown[at]], shown[at]);
      Object.assign(link, { ariaPosInSet: at + 1, ariaSetSize: shown.length }).style.top = `${at * ROW_HEIGHT}px`;
      rows.set(at, sheet.appendChild(link));
    }
  }

  function draw(run, state, { shown, opened, entries }) {
    if (listed.key !== shown.join()) {
      listed = { key: shown.join(), shown, rows: new Map() };
      list.replaceChildren(make("div"));
      list.firstChild.style.height = `${shown.length * ROW_HEIGHT}px`;
    }
    fill(run);
    fill(run, shown.indexOf(opened));
    for (const name of ["verdict", "cause"]) {
      const others = select(run, { ...state, [name]: null }).shown.map((index) => run.spikes[index]).filter((spike) => !spike.abandoned);
      for (const option of [...byId(name).options].slice(1)) {
        const count = others.filter((spike) => (name === "cause" ? spike.causes : [spike.verdict]).includes(option.value)).length;
        option.textContent = `${option.value} (${count.toLocaleString("en")})`;
      }
      byId(name).value = state[name] ?? "";
    }
    const labels = entries.filter(({ kind }) => kind !== "cause").map(({ label }) => label);
    byId("filter").hidden = !FILTERS.some((name) => state[name]);
    byId("filter").textContent = `${shown.length.toLocaleString("en")} ${labels.length ? `with ${labels.join(", ")}` : "listed"} · show all`;
    list.querySelector('[aria-selected="true"]')?.setAttribute("aria-selected", "false");
    list.removeAttribute("aria-activedescendant");
    if (opened === undefined) return;
    byId(`row-${opened}`).setAttribute("aria-selected", "true");
    list.setAttribute("aria-activedescendant", `row-${opened}`);
    const top = shown.indexOf(opened) * ROW_HEIGHT;
    if (top < list.scrollTop || top + ROW_HEIGHT > list.scrollTop + list.clientHeight) {
      list.scrollTop = top - list.clientHeight / 3;
    }
  }

  function drawRecurring(run, go) {
    const counted = run.spikes.filter((spike) => !spike.abandoned).length;
    for (const box of all("#recurring [data-kind]")) {
      const entries = run.recurring[box.dataset.kind];
      const button = ({ key, label, places }) => {
        const indices = Object.keys(places);
        const element = make("button");
        element.append(make("code", label), make("span", indices.length, "number"));
        element.style.setProperty("--fill", `${(100 * indices.length) / counted}%`);
        const spike = address.ofSpike(run.spikes[indices[0]]);
        element.addEventListener("click", () => go({ ...noFilter, ...spike, [box.dataset.kind]: key }, "center"));
        return element;
      };
      box.append(...entries.slice(0, FIRST_ENTRIES).map(button));
      if (!entries.length) box.append(make("p", "None appears twice.", "muted"));
      if (entries.length <= FIRST_ENTRIES) continue;
      const more = box.appendChild(make("button", `Show ${(entries.length - FIRST_ENTRIES).toLocaleString("en")} more`, "more"));
      more.addEventListener("click", () => {
        entries.slice(FIRST_ENTRIES).forEach((entry) => box.append(button(entry)));
        more.nextElementSibling.focus();
        more.remove();
      });
    }
  }

  // `go` changes the address, and says whether to bring the spike into sight.
  function listen(run, go) {
    const open = (index, sight) => index !== undefined && go(address.ofSpike(run.spikes[index]), sight);
    // The address need not name the open spike, and another filter would then open another.
    const openSpike = () => {
      const { opened, place } = select(run, address.read());
      const { step, epoch, mini, repeat } = opened === undefined ? {} : address.ofSpike(run.spikes[opened]);
      return opened === undefined ? {} : { step: String(step), epoch, mini, repeat, item: place || null };
    };
    const move = (by, sight) => {
      const { shown, opened } = select(run, address.read());
      open(shown[Math.min(Math.max(shown.indexOf(opened) + by, 0), shown.length - 1)], sight);
    };
    list.addEventListener("scroll", () => fill(run));
    // A row gets its link when it is pointed at, since the link carries whatever is chosen by then.
    list.addEventListener("pointerover", ({ target }) => {
      const link = target.closest("a");
      if (link) link.href = address.with(address.ofSpike(run.spikes[link.dataset.index]));
    });
    list.addEventListener("click", (event) => {
      const link = event.target.closest("a");
      if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      list.focus({ preventScroll: true });
      open(link.dataset.index, "nearest");
    });
    list.addEventListener("keydown", (event) => {
      const by = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10, End: Infinity, Home: -Infinity }[event.key];
      if (!by) return;
      event.preventDefault();
      move(by);
    });
    addEventListener("keydown", ({ key, ctrlKey, metaKey, altKey, target }) => {
      const by = { j: 1, k: -1 }[key];
      if (by && !ctrlKey && !metaKey && !altKey && target.tagName !== "SELECT") move(by, "nearest");
    });
    byId("previous").addEventListener("click", () => move(-1));
    byId("next").addEventListener("click", () => move(1));
    for (const name of ["verdict", "cause"]) {
      byId(name).addEventListener("change", () => {
        const change = { [name]: byId(name).value };
        const { opened } = select(run, { ...address.read(), ...openSpike(), ...change });
        const same = opened !== undefined && opened === select(run, address.read()).opened;
        go({ ...(same ? openSpike() : opened === undefined ? noSpike : address.ofSpike(run.spikes[opened])), ...change });
      });
    }
    byId("filter").addEventListener("click", () => go({ ...openSpike(), ...noFilter }));
    byId("spike").addEventListener("click", ({ target }) => {
      const place = target.closest(".choices button")?.dataset.place;
      if (place) go({ ...address.ofSpike(run.spikes[select(run, address.read()).opened]), item: place });
    });
    byId("timeline").on("plotly_click", ({ points }) => {
      const index = points[0].data.spikes?.[points[0].pointIndex];
      if (index === undefined) return;
      const filters = select(run, address.read()).shown.includes(index) ? {} : noFilter;
      go({ ...filters, ...address.ofSpike(run.spikes[index]) }, "center");
    });
    drawRecurring(run, go);
  }

  return { select, draw, listen };
})();
