// Shows one spike at a time. Its view was escaped when the page was written; tokens are only ever set as text.
"use strict";

const spikeView = (() => {
  const view = byId("spike");
  const packs = new Map();
  let opened = null;
  let data = null;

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
    return target;
  }

  function load(run, index) {
    const number = Math.floor(index / run.packSize);
    if (!packs.has(number)) packs.set(number, unpack(`spikes-${number}`).json());
    return packs.get(number).then((views) => views[index % run.packSize]);
  }

  function replace(index, content) {
    if (byId("layers")) Plotly.purge(byId("layers"));
    [opened, data] = [index, content];
    view.innerHTML = content.html;
  }

  // Opens the blamed thing at `place`, and returns the element that a link to it should bring into sight.
  function show(run, index, content, place) {
    if (index !== opened) {
      replace(index, content);
      if (data.profile) profileView.draw(view.querySelector(".profile"), data.profile, run.facets);
    }
    const sections = all(".blamed", view);
    const chosen = sections.find((section) => Number(section.dataset.place) === place) ?? sections[0];
    sections.forEach((section) => (section.hidden = section !== chosen));
    for (const button of all(".choices button", view)) {
      button.setAttribute("aria-pressed", button.dataset.place === chosen.dataset.place);
    }
    const response = chosen?.querySelector(".response");
    const inResponse = response && fillResponse(response);
    if (data.layers) charts.layers(byId("layers"), data.layers, Number(chosen?.dataset.place));
    return chosen?.querySelector(".passage mark:not(:empty)") ?? inResponse ?? view.querySelector(".headline");
  }

  function showNone() {
    replace(null, { html: '<p class="muted">No spike fits this filter.</p>' });
  }

  return { load, show, showNone };
})();
