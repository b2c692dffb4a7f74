// The page's charts. Their labels arrive escaped for plotly, which reads tags in them.
"use strict";

const charts = (() => {
  const NORM = "grad_norm";
  const [NORM_HEIGHT, SMALL_MARKER, FAR_ABOVE] = [170, 5, 30];
  const [MOST_NAMED, REACH, NOISY] = [3, 10, 0.1]; // symptoms of a panel; points on each side of a mean; a part of the range
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
  const column = (points, key) => points.map((point) => point[key]);
  const extent = (values) => [values.reduce((a, b) => Math.min(a, b), Infinity), values.reduce((a, b) => Math.max(a, b), -Infinity)];
  const isCrowded = (run) => run.marks.spikes.length + run.marks.unrecorded.length > 200;
  const known = (values) => values.filter((value) => value !== null);
  const axis = (own) => ({ gridcolor: colour("line"), linecolor: colour("line"), zeroline: false, ...own });
  const yAxis = (own) => axis({ exponentformat: "e", fixedrange: true, ...own });
  const ofMain = (run, name) => (run.runs.length > 1 ? `${name} (${run.runs[run.main].name})` : name);
  const scaleOf = (key) => (key === "reward" || key === "validation" ? linearScale : fittingScale);
  let normScale = null;

  function draw(element, traces, { xaxis, ...rest }) {
    const layout = {
      margin: { l: 52, r: 12, t: 26, b: 36 },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("muted") },
      hoverlabel: { bgcolor: colour("card"), bordercolor: colour("muted"), font: { color: colour("ink") }, align: "left" },
      hovermode: "closest",
      showlegend: true,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      xaxis: axis({ showgrid: false, ...xaxis }),
      ...rest,
    };
    const filled = traces.filter((trace) => trace.y.some((y) => y !== null));
    const named = new Set();
    for (const trace of filled) {
      trace.legendgroup = trace.name;
      trace.showlegend ??= !named.has(trace.name);
      if (trace.showlegend) named.add(trace.name);
    }
    return Plotly.react(element, filled, layout, { displayModeBar: false, responsive: true, showTips: false, doubleClick: "autosize" });
  }

  // A scale gives an axis, where a value is drawn on it, and the height of what is not finite.
  // A logarithmic one has no zero, so zeros get a line of their own below the rest.
  function logScale(values, withBad) {
    const logs = known(values).filter((value) => value > 0).map(Math.log10);
    const [low, high] = logs.length ? extent(logs) : [0, 0];
    const span = Math.max(high - low, 0.7);
    const [zero, top] = [10 ** (low - 0.25 * span), 10 ** (low + 1.25 * span)];
    const withZero = values.includes(0);
    const ticks = [...(withZero ? [[zero, "0"]] : []), ...(withBad ? [[top, "NaN, ∞"]] : [])];
    for (let power = Math.floor(low) - 1; logs.length && power <= low + 1.1 * span; power += Math.ceil(span / 4)) {
      for (const digit of span < 1.6 ? [1, 2, 5] : [1]) {
        const tick = Number(`${digit}e${power}`);
        const inside = Math.log10(tick) >= low - 0.1 * span && Math.log10(tick) <= low + 1.1 * span;
        if (inside) ticks.push([tick, Math.abs(power) < 4 ? String(tick) : `${digit}e${power}`]);
      }
    }
    const range = [low - (withZero ? 0.33 : 0.15) * span, low + (withBad ? 1.35 : 1.14) * span];
    return {
      axis: yAxis({ type: "log", range, tickvals: column(ticks, 0), ticktext: column(ticks, 1) }),
      place: (value) => (value === 0 ? zero : value),
      top,
    };
  }

  function linearScale(values, withBad) {
    const [low, high] = known(values).length ? extent(known(values)) : [0, 0];
    const span = high - low || Math.abs(high) || 1;
    const range = [low - 0.1 * span, high + (withBad ? 0.3 : 0.1) * span];
    return { axis: yAxis({ range, nticks: 4 }), place: (value) => value, top: high + 0.2 * span };
  }

  // A few values far above the rest would flatten the curve, so those get a logarithmic scale where there is one.
  function fittingScale(values, withBad) {
    const sorted = known(values).sort((a, b) => a - b);
    const flattened = sorted[0] >= 0 && sorted[sorted.length >> 1] > 0 && sorted.at(-1) > FAR_ABOVE * sorted[sorted.length >> 1];
    return (flattened ? logScale : linearScale)(values, withBad);
  }

  function stepAxis(run) {
    const ends = run.runs.flatMap((each) => [each.norm, ...Object.values(each.metrics)]).flatMap((curve) => [curve, curve.abandoned]);
    const steps = [...ends.flatMap((curve) => (curve.x.length ? extent(curve.x) : [])), ...column(run.marks.spikes, "x")];
    const [low, high] = extent([...steps, ...column(run.profiles?.all ?? [], "step"), ...known(column(run.runs, "checkpoint"))]);
    const room = Math.max(0.015 * (high - low), 0.5);
    const title = { text: "global step", standoff: 4, font: { size: 12 } };
    const [minallowed, maxallowed] = [low - room, high + room];
    const whole = { range: [minallowed, maxallowed], autorangeoptions: { minallowed, maxallowed } };
    return { title, exponentformat: "none", ...whole, ...(high - low < 8 ? { dtick: 1 } : {}) };
  }

  // A value with no neighbour makes no line, so it gets a dot.
  function line(name, { x, y }, scale, style, yaxis) {
    const alone = y.map((_, index) => (y[index - 1] ?? null) === null && (y[index + 1] ?? null) === null);
    const dots = y.length < 40 || alone.some((each, index) => each && y[index] !== null);
    const size = y.length < 40 ? 4 : alone.map((each) => (each ? 4 : 0));
    return {
      name, x, yaxis, y: y.map(scale.place), customdata: y, line: { width: 1.5, ...style },
      mode: dots ? "lines+markers" : "lines", marker: { size, opacity: 1, line: { width: 0 } },
      hovertemplate: "step %{x}: %{customdata}<extra>%{fullData.name}</extra>",
    };
  }

  function markers(name, points, marker, more) {
    const [x, y, text] = ["x", "y", "text"].map((key) => column(points, key));
    return { name, x, y, text, mode: "markers", marker, hoverinfo: "text", cliponaxis: false, ...more };
  }

  // One quantity of every run. `others` are further values that the scale must hold.
  function panel(run, curveOf, makeScale, yaxis, others = [], alsoBad = false) {
    const curves = run.runs.map(curveOf);
    const values = curves.flatMap((curve) => (curve ? [...curve.y, ...curve.abandoned.y] : []));
    const scale = makeScale([...values, ...others], alsoBad || curves.some((curve) => curve?.bad.length));
    const several = run.runs.length > 1;
    const traces = curves.flatMap((curve, index) => {
      if (!curve) return [];
      const color = colour(`run${index % 6}`);
      const bad = curve.bad.map((x) => ({ x, y: scale.top, text: `step ${x}: not finite` }));
      const mean = makeScale === logScale ? null : runningMean(curve);
      return [
        line("abandoned attempt", curve.abandoned, scale, { color: colour("faint"), dash: "dot" }, yaxis),
        { ...line(run.runs[index].name, curve, scale, { color }, yaxis), opacity: mean ? 0.3 : 1, ...(several ? {} : { showlegend: false }) },
        ...(mean ? [line(`mean of ${2 * REACH + 1} points`, mean, scale, { color, width: 2 }, yaxis)] : []),
        markers("not finite", bad, { symbol: "x-thin", size: 6, line: { width: 1.5, color } }, { yaxis }),
      ];
    });
    return { scale, traces };
  }

  // Upright lines at the onset, the last good checkpoint, and where runs part.
  function landmarks(run) {
    const { onset, checkpoint } = run.runs[run.main];
    const marks = [
      [ofMain(run, "last good checkpoint"), checkpoint, "good"],
      [ofMain(run, "onset of trouble"), onset, "spike"],
      ...run.partings.map((step) => ["runs part", step, "ink"]),
    ];
    return marks.filter(([, step]) => step !== null).map(([name, step, shade]) => ({
      type: "line", name: `${name}: step ${step}`, showlegend: true, x0: step, x1: step, yref: "paper", y0: 0, y1: 1,
      line: { color: colour(shade), width: 1.5, dash: shade === "spike" ? "solid" : "dash" }, layer: "below",
    }));
  }

  // Thousands of markers are slow to draw, and hide each other. This keeps one in each square of a marker's size.
  function inSight(points, element, [left, right], [bottom, top]) {
    const [columns, rows] = [element.clientWidth / SMALL_MARKER, NORM_HEIGHT / SMALL_MARKER];
    const squares = new Map();
    for (const point of points) {
      const across = Math.min(Math.max((point.x - left) / (right - left), -0.1), 1.1);
      const square = [across * columns, (Math.log10(point.y) / (top - bottom)) * rows].map(Math.floor).join();
      if (!squares.has(square)) squares.set(square, point);
    }
    return [...squares.values()];
  }

  function normPanel(run, element, steps) {
    const { threshold, warnings } = run.runs[run.main];
    const spikes = run.marks.spikes.map((mark, index) => ({ ...run.spikes[index], ...mark, index }));
    const unrecorded = run.marks.unrecorded.map((mark) => ({ ...mark, text: "A spike without a record here" }));
    const heights = column([...spikes, ...unrecorded], "y");
    // The threshold of the first steps is far above any norm, so the scale holds only its median.
    const usual = known(threshold.y).sort((a, b) => a - b).filter((_, index, all) => index === all.length >> 1);
    const { scale, traces } = panel(run, (each) => each.norm, logScale, "y", [...heights, ...usual], heights.includes(null));
    const placed = (points) => {
      const every = points.map((point) => ({ ...point, y: scale.place(point.y) ?? scale.top }));
      return isCrowded(run) ? inSight(every, element, steps, scale.axis.range) : every;
    };
    const size = isCrowded(run) ? SMALL_MARKER : 9;
    const clickable = (name, test, symbol, shade) => {
      const points = placed(spikes.filter(test));
      // Plotly hovers the smaller of two marks, unless both are 6 pixels or less. An outline does not count.
      const marker = { symbol, size: 5, color: colour(shade), line: { color: colour(shade), width: size - 5 } };
      return markers(name, points, marker, { spikes: column(points, "index") });
    };
    const floor = 10 ** scale.axis.range[0];
    traces.push(
      { ...line(ofMain(run, "threshold"), threshold, scale, { color: colour("muted"), width: 1, dash: "dash" }), hoverinfo: "skip", hovertemplate: null },
      markers(ofMain(run, "warning"), warnings.map((each) => ({ ...each, y: floor })), { symbol: "triangle-up", size: 11, color: colour("warn") }),
      markers("spike without a record", placed(unrecorded), { symbol: "circle-open", size, color: colour("spike") }),
      clickable("abandoned spike", (spike) => spike.abandoned, "circle", "faint"),
      clickable(ofMain(run, "spike"), (spike) => !spike.abandoned, "circle", "spike"),
    );
    normScale = scale;
    return { scale, traces };
  }

  // Each symptom of one metric: a line at its onset, a shaded stretch of its panel, and its name above the panel.
  function symptoms(run, key, yaxis, lastStep) {
    const own = run.runs.flatMap((each, index) => each.symptoms.filter(({ metric }) => metric === key).map((one) => ({ ...one, index })));
    const shade = (index) => colour(run.runs.length > 1 ? `run${index % 6}` : "spike");
    const inPanel = { yref: `${yaxis} domain`, y0: 0, y1: 1, layer: "below" };
    const shapes = own.flatMap(({ since, until, index }) => [
      { ...inPanel, type: "rect", x0: since, x1: until ?? lastStep, fillcolor: shade(index), opacity: 0.08, line: { width: 0 } },
      { ...inPanel, type: "line", x0: since, x1: since, line: { color: shade(index), width: 1.5, dash: "dot" } },
    ]);
    const names = own.slice(0, MOST_NAMED).map(({ name, index }) => `<span style="color:${shade(index)}">${name}</span>`);
    return { shapes, text: [...names, ...(own.length > MOST_NAMED ? ["…"] : [])].join(" · ") };
  }

  // The numbers that the conclusion quotes of one metric, each as a level line over the steps that it stands for.
  function levels(run, key, scale, yaxis) {
    return run.runs.flatMap((each, index) => each.levels.filter(({ metric, value }) => metric === key && value !== null).map(({ value, text, first, last }) => {
      const color = colour(run.runs.length > 1 ? `run${index % 6}` : "ink");
      return {
        name: "level", x: [first, (first + last) / 2, last], y: Array(3).fill(scale.place(value)), text: ["", text, ""], yaxis,
        mode: "lines+text", textposition: "top center", textfont: { color }, line: { color, width: 1 },
        cliponaxis: false, showlegend: false, hoverinfo: "skip",
      };
    }));
  }

  // A curve that jumps by much of its range at every step hides its level, so its running mean is drawn over it.
  function runningMean({ x, y, thinned }) {
    const [low, high] = extent(known(y));
    const jumps = y.slice(1).reduce((sum, value, index) => sum + Math.abs(value - y[index]), 0);
    if (thinned || y.length < 6 * REACH || y.includes(null) || jumps / y.length <= NOISY * (high - low)) return null;
    const around = (index) => y.slice(Math.max(index - REACH, 0), index + REACH + 1);
    return { x, y: y.map((_, index) => Number((around(index).reduce((a, b) => a + b) / around(index).length).toPrecision(4))) };
  }

  // The main metrics and those of the symptoms, one above the other on one axis of steps. The lowest has the axis `y`.
  function timeline(element, run) {
    const heights = run.panels.map(([key]) => (key === NORM ? NORM_HEIGHT : 104));
    const total = heights.reduce((a, b) => a + b);
    element.style.height = `${total + (element.clientWidth < 600 ? 150 : 66)}px`;
    const layout = { xaxis: { ...stepAxis(run), anchor: "y" }, shapes: landmarks(run), annotations: [], uirevision: "kept" };
    const steps = element._fullLayout?.xaxis.range ?? layout.xaxis.range;
    let above = 0;
    const traces = run.panels.flatMap(([key, name], index) => {
      const number = index === run.panels.length - 1 ? "" : index + 2;
      const own = key === NORM ? normPanel(run, element, steps) : panel(run, (each) => each.metrics[key], scaleOf(key), `y${number}`);
      const domain = [Math.max(1 - (above + heights[index]) / total, 0), 1 - (above + 24) / total];
      above += heights[index];
      layout[`yaxis${number}`] = { ...own.scale.axis, domain };
      const marked = symptoms(run, key, `y${number}`, layout.xaxis.range[1]);
      layout.shapes.push(...marked.shapes);
      layout.annotations.push({
        text: `<b>${name}</b>${marked.text && `   ${marked.text}`}`, xref: "paper", yref: "paper", x: 0, y: domain[1], xanchor: "left", yanchor: "bottom",
        showarrow: false, font: { color: colour("ink") },
      });
      return [...own.traces, ...levels(run, key, own.scale, `y${number}`)];
    });
    return draw(element, traces, layout);
  }

  // Circles the open spike. The ring lies over the chart, because plotly would draw every curve again to move it.
  function ring(element, run, index) {
    element.ringed = run.marks.spikes[index];
    if (!byId("ring")) {
      element.append(Object.assign(make("i"), { id: "ring" }));
      element.on("plotly_afterplot", () => placeRing(element));
    }
    placeRing(element);
  }

  function placeRing({ ringed: mark, _fullLayout: { xaxis, yaxis } }) {
    byId("ring").hidden = !(mark?.x >= xaxis.range[0] && mark.x <= xaxis.range[1]);
    if (!mark) return;
    byId("ring").style.left = `${xaxis._offset + xaxis.c2p(mark.x)}px`;
    byId("ring").style.top = `${yaxis._offset + yaxis.c2p(normScale.place(mark.y) ?? normScale.top)}px`;
  }

  function metric(element, run, key) {
    const { scale, traces } = panel(run, (each) => (key === NORM ? each.norm : each.metrics[key]), scaleOf(key), "y");
    const xaxis = stepAxis(run);
    const shapes = [...landmarks(run), ...symptoms(run, key, "y", xaxis.range[1]).shapes];
    return draw(element, [...traces, ...levels(run, key, scale, "y")], { xaxis, yaxis: scale.axis, shapes });
  }

  // The shares of one facet's largest labels. A profile that does not list a label leaves a gap.
  function shares(element, run, facet, step) {
    const profiles = run.profiles.all;
    const sizes = new Map();
    for (const [label, share] of profiles.flatMap(({ facets }) => facets[facet] ?? [])) {
      sizes.set(label, (sizes.get(label) ?? 0) + Math.abs(share));
    }
    const labels = [...sizes.keys()].sort((a, b) => sizes.get(b) - sizes.get(a)).slice(0, 6);
    const traces = labels.map((label, index) => ({
      name: run.profiles.labels[label], x: column(profiles, "step"), mode: "lines+markers", marker: { size: 4 },
      y: profiles.map(({ facets }) => facets[facet]?.find(([own]) => own === label)?.[1] ?? null),
      line: { color: colour(`run${index}`), width: 1.5 }, hovertemplate: "step %{x}: %{y:.1%}<extra>%{fullData.name}</extra>",
    }));
    const chosen = { type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, layer: "below", line: { color: colour("line"), width: 8 } };
    const yaxis = yAxis({ tickformat: ".0%", zeroline: true, zerolinecolor: colour("faint") });
    return draw(element, traces, { xaxis: stepAxis(run), yaxis, shapes: [chosen, ...landmarks(run)] });
  }

  function layers(element, profile, place) {
    const text = profile.names;
    const own = profile.own[place] ?? [];
    const scale = logScale([...profile.spike, ...own, ...profile.healthy], profile.nonfinite.length > 0);
    const curve = (name, y, shade, dash) => ({
      ...line(name, { x: text.map((_, index) => index), y }, scale, { color: colour(shade), width: dash ? 1 : 2, dash }),
      text, hovertemplate: "%{text}<br>%{customdata}<extra></extra>",
    });
    const bad = profile.nonfinite.map((x) => ({ x, y: scale.top, text: text[x] }));
    const traces = [
      curve("spike", profile.spike, "spike"),
      curve("blamed alone", own, "ink", "dot"),
      curve(profile.healthyName, profile.healthy, "calm"),
      markers("not finite", bad, { symbol: "x", size: 7, color: colour("spike") }),
    ];
    const every = Math.ceil(text.length / Math.max(2, Math.floor(element.clientWidth / 110)));
    const tickvals = text.map((_, index) => index).filter((index) => index % every === 0);
    const ticktext = tickvals.map((index) => text[index].split(".").slice(-2).join(".").replace(/^model\./, ""));
    return draw(element, traces, { xaxis: { tickvals, ticktext, tickangle: 0, fixedrange: true, automargin: true }, yaxis: scale.axis });
  }

  return { isCrowded, timeline, ring, metric, shares, layers };
})();
