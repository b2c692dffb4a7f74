// The page's three charts. Their labels arrive escaped for plotly, which reads tags in them.
"use strict";

const charts = (() => {
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
  const column = (points, key) => points.map((point) => point[key]);

  function draw(element, traces, { xaxis, yaxis, ...rest }) {
    const axis = { gridcolor: colour("line"), linecolor: colour("line"), zeroline: false, automargin: true };
    const layout = {
      margin: { l: 44, r: 10, t: 26, b: 24 },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("muted") },
      hoverlabel: { bgcolor: colour("card"), bordercolor: colour("muted"), font: { color: colour("ink") }, align: "left" },
      hovermode: "closest",
      showlegend: true,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      xaxis: { ...axis, showgrid: false, ...xaxis },
      yaxis: { ...axis, exponentformat: "e", fixedrange: true, ...yaxis },
      // Things with no finite height stand along the top or the bottom, on this hidden axis.
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
      ...rest,
    };
    const filled = traces.filter((trace) => trace.y.some((y) => y !== null));
    return Plotly.react(element, filled, layout, { displayModeBar: false, responsive: true, showTips: false });
  }

  // A logarithmic axis with room at both ends, and round ticks however few powers of ten it spans.
  function logAxis(values, above) {
    const logs = values.filter((value) => value !== null).map(Math.log10);
    if (!logs.length) return { type: "log", range: [0, 1], visible: false };
    const low = logs.reduce((a, b) => Math.min(a, b));
    const high = logs.reduce((a, b) => Math.max(a, b));
    const span = Math.max(high - low, 0.7);
    const tickvals = [];
    const ticktext = [];
    for (let power = Math.floor(low) - 1; power <= low + 1.3 * span; power += Math.ceil(span / 5)) {
      for (const digit of span < 1.8 ? [1, 2, 5] : [1]) {
        const tick = Number(`${digit}e${power}`);
        tickvals.push(tick);
        ticktext.push(Math.abs(power) < 4 ? String(tick) : `${digit}e${power}`);
      }
    }
    return { type: "log", range: [low - 0.16 * span, low + (1 + above) * span], tickvals, ticktext };
  }

  function stepAxis(steps) {
    const span = steps[steps.length - 1] - steps[0];
    const ticks = span < 8 ? { dtick: 1 } : {};
    const range = span < 1 ? { range: [steps[0] - 1, steps[0] + 1.5] } : {};
    return { title: { text: "global step", standoff: 4, font: { size: 12 } }, exponentformat: "none", ...ticks, ...range };
  }

  function markers(name, points, marker, more = {}) {
    const [x, y, text] = ["x", "y", "text"].map((key) => column(points, key));
    return { name, x, y, text, mode: "markers", marker, hoverinfo: "text", cliponaxis: false, ...more };
  }

  function warnings(data) {
    const points = data.warnings.map((warning) => ({ ...warning, y: 0.04 }));
    return markers("warning", points, { symbol: "triangle-up", size: 11, color: colour("warn") }, { yaxis: "y2" });
  }

  function timeline(element, data, selected) {
    const spikes = data.spikes.map((spike, index) => ({ ...spike, index }));
    const finite = (points) => points.filter((point) => point.y !== null);
    const onTop = (points) => points.filter((point) => point.y === null).map((point) => ({ ...point, y: 0.95 }));
    const unrecorded = data.unrecorded.map((point) => ({ ...point, text: "A spike without a record here" }));
    const size = spikes.length > 200 ? 6 : 10;
    const red = colour("spike");
    const clickable = (name, points, symbol, yaxis) =>
      markers(name, points, { symbol, size, color: red }, { customdata: column(points, "index"), yaxis });
    const ring = (points, yaxis) =>
      markers("", points.filter((point) => point.index === selected),
        { symbol: "circle-open", size: 20, color: colour("ink"), line: { width: 1.5 } },
        { yaxis, hoverinfo: "skip", showlegend: false });
    const mode = data.x.length < 40 ? "lines+markers" : "lines";
    const traces = [
      { name: "gradient norm", x: data.x, y: data.norm, mode: "lines", hoverinfo: "skip",
        line: { color: colour("calm"), width: 1.5 } },
      { name: "threshold", x: data.x, y: data.threshold, mode, hoverinfo: "skip",
        marker: { size: 3 }, line: { color: colour("muted"), width: 1.2, dash: "dash", shape: "hvh" } },
      warnings(data),
      markers("no record", finite(unrecorded), { symbol: "circle-open", size, color: red }),
      markers("not finite, no record", onTop(unrecorded), { symbol: "x-open", size, color: red }, { yaxis: "y2" }),
      clickable("spike", finite(spikes), "circle", "y"),
      clickable("not finite", onTop(spikes), "x", "y2"),
      ring(finite(spikes), "y"),
      ring(onTop(spikes), "y2"),
    ];
    const heights = [...data.norm, ...data.threshold, ...column(spikes, "y")];
    const yaxis = logAxis(heights, onTop([...spikes, ...unrecorded]).length ? 0.3 : 0.14);
    return draw(element, traces, { xaxis: stepAxis(data.x), yaxis, uirevision: "kept" });
  }

  function layers(element, profile, chosen) {
    const text = profile.names;
    const hovertemplate = "%{text}<br>%{y}<extra></extra>";
    const line = (name, y, shade, dash) => ({
      name, y, text, hovertemplate, mode: text.length > 40 || dash ? "lines" : "lines+markers",
      marker: { size: 4 }, line: { color: colour(shade), width: dash ? 1 : 2, dash },
    });
    const own = profile.own[chosen] ?? [];
    const bad = profile.nonfinite.map((x) => ({ x, y: 0.95, text: text[x] }));
    const traces = [
      line("spike", profile.spike, "spike"),
      line("blamed alone", own, "ink", "dot"),
      line(profile.healthyName, profile.healthy, "calm"),
      markers("not finite", bad, { symbol: "x", size: 7, color: colour("spike") }, { yaxis: "y2" }),
    ];
    const every = Math.ceil(text.length / Math.max(2, Math.floor(element.clientWidth / 110)));
    const tickvals = text.map((_, index) => index).filter((index) => index % every === 0);
    const ticktext = tickvals.map((index) => text[index].split(".").slice(-2).join(".").replace(/^model\./, ""));
    const yaxis = logAxis([...profile.spike, ...own, ...profile.healthy], bad.length ? 0.3 : 0.1);
    return draw(element, traces, { xaxis: { tickvals, ticktext, tickangle: 0, fixedrange: true }, yaxis });
  }

  function metric(element, data, name) {
    const trace = {
      x: data.steps, y: data.metrics[name], mode: data.steps.length > 100 ? "lines" : "lines+markers",
      marker: { size: 4 }, line: { color: colour("calm"), width: 1.5 },
      hovertemplate: "step %{x}: %{y}<extra></extra>",
    };
    return draw(element, [trace, warnings(data)], { xaxis: stepAxis(data.steps), showlegend: false });
  }

  return { timeline, layers, metric };
})();
