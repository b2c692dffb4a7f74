// A profile as bars: for each label of each facet, its share of the gradient over its part of the tokens.
"use strict";

const profileView = (() => {
  // A share is drawn red if it is this far above what its tokens usually hold, and twice as large.
  // Their part of the tokens is no such measure: unlikely tokens hold much of any healthy gradient.
  const STANDS_OUT = 0.15;
  const percent = (part) => (part === null ? "" : `${(100 * part).toFixed(Math.abs(part) < 0.0995 ? 1 : 0).replace("-0.0", "0.0")}%`);

  function facetTable(bars) {
    const parts = bars.flatMap(([, ...own]) => own).filter((part) => part !== null);
    const [low, high] = [Math.min(0, ...parts), Math.max(1, ...parts)];
    const across = (part) => `${(100 * part) / (high - low)}%`;
    const table = make("table");
    table.insertRow().append(make("th"), make("th"), make("th", "share", "number"), make("th", "tokens", "number"));
    for (const [label, share, tokens, usual] of bars) {
      const row = table.insertRow();
      if (usual !== null && share > Math.max(usual + STANDS_OUT, 2 * usual)) row.className = "high";
      row.title = label + (usual === null ? "" : `: usually ${percent(usual)}`);
      const drawing = make("div", "", "bars");
      for (const [kind, part] of [["share", share], ["tokens", tokens]]) {
        const style = { left: across(Math.min(part, 0) - low), width: across(Math.abs(part)) };
        Object.assign(drawing.appendChild(make("i", "", kind)).style, style);
      }
      if (usual !== null) drawing.appendChild(make("i", "", "usual")).style.left = across(usual - low);
      const cell = make("td");
      cell.append(drawing);
      row.append(make("td", label), cell, make("td", percent(share), "number"), make("td", percent(tokens), "number"));
    }
    return table;
  }

  function draw(box, profile, glossary) {
    const facets = make("div", "", "facets");
    for (const [key, bars] of Object.entries(profile.facets)) {
      const [name, meaning] = glossary[key] ?? [key, ""];
      const facet = facets.appendChild(make("div", "", "facet"));
      facet.appendChild(make("h4", `${name} `)).append(make("span", meaning, "muted"));
      facet.append(facetTable(bars));
    }
    const key = [
      "The thick bar is these tokens' share of the gradient, and the thin bar their part of all tokens.",
      "A share is negative where they pull against the rest.",
      facets.querySelector(".usual") ? "The tick is their usual share, before any trouble." : "Healthy steps are uneven too, so an uneven profile alone is no fault.",
      facets.querySelector(".high") ? "Red is a share far above the usual." : "",
    ];
    box.replaceChildren(make("p", profile.caption), make("p", key.join(" "), "muted"), facets);
  }

  return { draw };
})();
