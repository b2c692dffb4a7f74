// Opens one spike at a time. Its view was escaped when the page was written; tokens are only ever set as text.
"use strict";

(() => {
  const byId = (id) => document.getElementById(id);
  const all = (selector, root = document) => [...root.querySelectorAll(selector)];
  const stored = (name) => JSON.parse(byId(`data-${name}`).textContent);
  const run = stored("timeline");
  const links = all("#spikes a");
  const view = byId("spike");
  let selected = null;
  let chosen = 0;
  let data = null;

  function make(tag, text, className = "") {
    return Object.assign(document.createElement(tag), { textContent: text, className });
  }

  function fillResponse(box) {
    const row = data.rows[box.dataset.row];
    const focus = Number(box.dataset.focus);
    const content = document.createDocumentFragment();
    const gap = (count) => count && content.append(make("div", `${count.toLocaleString("en")} tokens left out`, "gap"));
    let next = 0;
    let target = null;
    for (const { start, tokens, shades } of row.parts) {
      gap(start - next);
      tokens.forEach((token, offset) => {
        const position = start + offset;
        const marks = row.marks.filter(([from, to]) => from <= position && position < to);
        const element = make(marks.length ? "mark" : "span", token);
        if (marks.length && token.trim() === "") element.textContent = token.replaceAll(" ", "␣");
        // A response can end in the middle of a character.
        if (token === "" && marks.some(([, to]) => position === to - 1)) element.textContent = "\ufffd";
        if (marks.some(([from]) => from === focus)) element.className = "focus";
        if (shades[offset]) element.style.setProperty("--shade", shades[offset] / 100);
        element.title = `position ${position}`;
        if (position === focus) target = element;
        content.append(element);
      });
      next = start + tokens.length;
    }
    gap(row.length - next);
    box.replaceChildren(content);
    if (target) box.scrollTop = target.offsetTop - box.clientHeight / 2 + 12;
  }

  function choose(index) {
    chosen = index;
    all(".choices button", view).forEach((button, i) => button.setAttribute("aria-pressed", i === index));
    const sections = all(".blamed", view);
    sections.forEach((section, i) => (section.hidden = i !== index));
    const box = sections[index]?.querySelector(".response");
    if (box) fillResponse(box);
    if (data.layers) charts.layers(byId("layers"), data.layers, index);
  }

  function open(index) {
    if (index === selected) return;
    links[selected]?.removeAttribute("aria-current");
    selected = index;
    links[index].setAttribute("aria-current", "true");
    if (byId("layers")) Plotly.purge(byId("layers"));
    view.innerHTML = byId(`view-${index}`).textContent;
    data = stored(index);
    all(".choices button", view).forEach((button, i) => button.addEventListener("click", () => choose(i)));
    all(".copy", view).forEach((button) => button.addEventListener("click", () => copy(button)));
    choose(0);
    charts.timeline(byId("timeline"), run, selected);
    const list = byId("spikes");
    const top = links[index].offsetTop;
    if (top < list.scrollTop || top + links[index].offsetHeight > list.scrollTop + list.clientHeight) {
      list.scrollTop = top - list.clientHeight / 3;
    }
  }

  async function copy(button) {
    const code = button.previousElementSibling;
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      // Browsers offer no clipboard to a page served over plain HTTP.
      getSelection().selectAllChildren(code);
      button.textContent = "Selected";
    }
  }

  function go(index) {
    location.hash = `spike-${index + 1}`;
    open(index);
  }

  function move(direction) {
    let index = selected + direction;
    while (links[index]?.hidden) index += direction;
    if (links[index]) go(index);
  }

  function filter(button) {
    const kept = button && new Set(button.dataset.spikes.split(",").map(Number));
    links.forEach((link, index) => (link.hidden = Boolean(kept) && !kept.has(index)));
    byId("filter").hidden = !kept;
    if (!kept) return;
    byId("filter").textContent = `${kept.size} with ${button.querySelector("code").textContent} · show all`;
    go([...kept][0]);
    view.parentElement.scrollIntoView();
  }

  function followAddress() {
    const index = Number(location.hash.replace("#spike-", "")) - 1;
    open(links[index] ? index : 0);
  }

  function drawRun() {
    if (byId("timeline")) charts.timeline(byId("timeline"), run, selected);
    if (byId("metric")) charts.metric(byId("metric-chart"), run, byId("metric").value);
  }

  if (links.length) {
    followAddress();
    addEventListener("hashchange", followAddress);
    byId("timeline").on("plotly_click", ({ points }) => {
      if (points[0].customdata === undefined) return;
      go(points[0].customdata);
      view.querySelector(".summary").scrollIntoView({ block: "nearest" });
    });
    byId("previous").addEventListener("click", () => move(-1));
    byId("next").addEventListener("click", () => move(1));
    byId("filter").addEventListener("click", () => filter(null));
    all("#recurring button").forEach((button) => button.addEventListener("click", () => filter(button)));
    addEventListener("keydown", (event) => {
      const direction = { j: 1, k: -1 }[event.key];
      if (direction && !event.ctrlKey && !event.metaKey && event.target.tagName !== "SELECT") move(direction);
    });
  }
  drawRun();
  byId("metric")?.addEventListener("change", drawRun);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
    drawRun();
    if (data) choose(chosen);
  });
  document.body.dataset.ready = "true";
})();
