// Draws the charts from the points that plots.py chose. Text from a log reaches the page only as
// text nodes, and reaches plotly, whose labels are a kind of HTML, only through `literal`.
"use strict";

const FIRST_CHARTS = 12; // The rest wait behind a button, so that a page of hundreds opens at once.
const DOTTED_POINTS = 25; // A curve with no more than this shows each as a dot.
const FEWEST_MEANS = 20; // Fewer would misdraw a curve's shape.
const LARGEST = 1e300; // plotly silently drops values near the largest float.
const TELLING = /loss|acc|val|eval|test|map|top1|reward/i;
const KINDS = ["metric", "throughput", "time", "timer", "resource"];
const SPEEDS = ["throughput", "time"];
const CONFIG = { displayModeBar: false, showTips: false, doubleClick: false };

const byId = (id) => document.getElementById(id);
const runs = JSON.parse(byId("plots").textContent);
const view = { steps: null, smooth: true, everything: false, hiddenRuns: new Set() };

// Text

const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const sorted = (numbers) => [...numbers].sort((a, b) => a - b);
const thinned = (curve) => curve.steps.length < curve.count;
const drawable = (value) => typeof value === "number" && Math.abs(value) < LARGEST;

function literal(text) {
  const short = text.length > 40 ? `${text.slice(0, 19)}…${text.slice(-20)}` : text;
  return short.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function element(name, className, ...children) {
  const made = Object.assign(document.createElement(name), { className });
  made.append(...children);
  return made;
}

function key(name, run) {
  const made = element(name, "key", run.label);
  made.style.setProperty("--color", `var(${run.color})`);
  made.title = run.label;
  return made;
}

function toggle(button, pressed, changed) {
  button.setAttribute("aria-pressed", pressed);
  button.onclick = () => {
    pressed = !pressed;
    button.setAttribute("aria-pressed", pressed);
    changed(pressed);
  };
  return button;
}

function figure(value, unit) {
  if (typeof value !== "number") return value ?? "-";
  const scales = { s: { s: 1, ms: 1e-3, µs: 1e-6 }, B: { GB: 1e9, MB: 1e6, kB: 1e3, B: 1 } }[unit];
  const size = Math.abs(value);
  if (scales) {
    const [name, scale] = Object.entries(scales).find(([, least]) => size >= least) ?? [unit, 1];
    return `${figure(Number((value / scale).toPrecision(3)))} ${name}`;
  }
  if (size && (size < 1e-3 || size >= 1e7)) return value.toExponential(2);
  return size >= 1000 ? Math.round(value).toLocaleString("en") : `${Number(value.toPrecision(4))}`;
}

// What plotly is given

function layout(unit, steps) {
  const [from, to] = view.steps ?? [steps[0], steps.at(-1)];
  const axis = { gridcolor: color("--grid"), zeroline: false, automargin: true, nticks: 6 };
  const units = unit ? { tickformat: "~s", ticksuffix: unit } : { minexponent: 3 };
  return {
    margin: { l: 40, r: 6, t: 8, b: 24 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: color("--muted") },
    paper_bgcolor: color("--card"),
    plot_bgcolor: color("--card"),
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: {
      namelength: -1,
      align: "left",
      bgcolor: color("--card"),
      bordercolor: color("--muted"),
      font: { color: color("--text"), size: 12 },
    },
    // On a touch screen a drag has to scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    xaxis: {
      ...axis,
      ...(view.steps && { range: [...view.steps] }),
      ...(to - from < 6 && { dtick: 1, tickformat: ",d" }), // There is no step 1.5.
      type: "linear",
      showgrid: false,
      linecolor: color("--line"),
      hoverformat: ",d",
      unifiedhovertitle: { text: "step %{x:,d}" },
      spikecolor: color("--muted"),
      spikethickness: 1,
    },
    yaxis: { ...axis, ...units, fixedrange: true, ticklabelstandoff: 4 },
  };
}

// Whether one label can give every run's value at a step. If not, it names the nearest point.
function shareSteps(lines) {
  const longest = lines.reduce((a, { curve }) => (curve.steps.length > a.length ? curve.steps : a), []);
  return lines.every(({ curve }) => !thinned(curve) && curve.steps.every((s, i) => s === longest[i]));
}

function curveTraces({ run, curve }, together) {
  const ink = color(run.color);
  const name = literal(run.label);
  const label = (value) =>
    together ? value : `<b>${value}</b> at step %{x:,d}<br>%{fullData.name}<extra></extra>`;
  const y = curve.values.map((value) => (drawable(value) ? value : null));
  const smooth = view.smooth && curve.means.length >= FEWEST_MEANS;
  // A line cannot show a value that has no neighbour.
  const dots = y.map((_, i) => y.length <= DOTTED_POINTS || (y[i - 1] ?? y[i + 1] ?? null) === null);
  const off = [...y.keys()].filter((i) => y[i] === null);
  const logged = {
    name, x: curve.steps, y,
    mode: dots.some((dot, i) => dot && y[i] !== null) ? "lines+markers" : "lines",
    line: { color: ink, width: smooth ? 1 : 1.6 },
    marker: { color: ink, opacity: 1, size: dots.map((dot) => (dot ? 6 : 0)), line: { width: 0 } },
    opacity: smooth ? 0.35 : 1,
    hovertemplate: label(curve.unit ? `%{y:.4~s}${curve.unit}` : "%{y:,.6~g}"),
  };
  const means = {
    x: curve.middles, y: curve.means,
    mode: "lines", line: { color: ink, width: 1.8 }, hoverinfo: "skip",
  };
  const crosses = {
    name, x: off.map((i) => curve.steps[i]), y: off.map(() => 0.96), yaxis: "y2",
    text: off.map((i) => `${curve.values[i]}`), hovertemplate: label("%{text}"),
    mode: "markers", marker: { symbol: "x", size: 8, color: ink },
  };
  return [logged, smooth && means, off.length && crosses].filter(Boolean);
}

// The values within the zoomed steps, which plotly would not fit the y axis to by itself.
function zoomedRange(lines, log) {
  const [from, to] = view.steps;
  const values = lines
    .flatMap(({ curve }) => curve.values.filter((_, i) => curve.steps[i] >= from && curve.steps[i] <= to))
    .filter((value) => drawable(value) && (!log || value > 0))
    .map((value) => (log ? Math.log10(value) : value))
    .sort((a, b) => a - b);
  const margin = (values.at(-1) - values[0]) / 12;
  return margin > 0 ? [values[0] - margin, values.at(-1) + margin] : undefined;
}

// A dotted line at the step of each finding about this chart.
function findingLines(chart, lines) {
  const about = (metric) => (SPEEDS.includes(chart.kind) ? !metric : metric === chart.name);
  return lines.flatMap(({ run }) =>
    run.marks.filter(([, metric]) => about(metric)).map(([step]) => ({
      type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1,
      line: { color: color(run.color), width: 1, dash: "dot" },
    })),
  );
}

function curvePlot(chart) {
  const lines = chart.lines.filter(({ run }) => !view.hiddenRuns.has(run));
  const look = layout(chart.unit, sorted(lines.flatMap(({ curve }) => [curve.steps[0], curve.steps.at(-1)])));
  const speed = SPEEDS.includes(chart.kind);
  const values = lines.flatMap(({ curve }) => curve.values.filter(drawable));
  const together = shareSteps(lines);
  Object.assign(look.yaxis, {
    type: chart.log ? "log" : "linear",
    minorloglabels: "complete",
    rangemode: speed ? "tozero" : "normal",
    range: view.steps ? zoomedRange(lines, chart.log) : undefined,
    visible: values.length > 0,
    // A rate reads well as 20k, but a learning rate does not as 20µ.
    exponentformat: values.some((value) => Math.abs(value) >= 1000) ? "SI" : "e",
  });
  look.yaxis2 = { overlaying: "y", range: [0, 1], visible: false, fixedrange: true };
  look.shapes = findingLines(chart, lines);
  if (!together) look.hovermode = "closest";
  return [lines.flatMap((line) => curveTraces(line, together)), look];
}

function phasePlot(run, card) {
  const { ends, spans, seconds } = run.phases;
  const keys = card.querySelectorAll("tbody .key");
  const traces = seconds.map(([name, y], index) => ({
    type: "bar", name: literal(name), y,
    x: ends.map((end, i) => end - (spans[i] - 1) / 2),
    width: spans,
    marker: { color: getComputedStyle(keys[index], "::before").backgroundColor, line: { width: 0 } },
    hovertemplate: "%{y:.3~s}s",
  }));
  const look = { ...layout("s", [ends[0] - spans[0], ends.at(-1)]), barmode: "stack", bargap: 0 };
  look.xaxis.unifiedhovertitle.text = "around step %{x:,d}";
  return [traces, look];
}

// Drawing. A plot is drawn again only while it is near the screen.

const plots = new Map();
const nearScreen = new IntersectionObserver(
  (entries) => entries.forEach(({ target, isIntersecting }) => {
    plots.get(target).near = isIntersecting;
    if (isIntersecting && plots.get(target).stale) draw(target);
  }),
  { rootMargin: "300px" },
);
const resized = new ResizeObserver((entries) => entries.forEach(({ target }) => {
  const { width, height } = target.layout ?? {};
  if (width !== target.clientWidth || height !== target.clientHeight) refresh(target);
}));

function addPlot(node, content) {
  plots.set(node, { content, stale: true, near: false });
  nearScreen.observe(node);
  resized.observe(node);
}

function draw(node) {
  if (!node.clientWidth) return;
  const first = !node.layout;
  const [traces, look] = plots.get(node).content();
  plots.get(node).stale = false;
  Plotly.react(node, traces, { ...look, width: node.clientWidth, height: node.clientHeight }, CONFIG);
  if (!first) return;
  node.on("plotly_doubleclick", () => zoom(null));
  node.on("plotly_relayout", (change) => {
    if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) zoom([...node.layout.xaxis.range]);
  });
}

function refresh(node) {
  plots.get(node).stale = true;
  if (plots.get(node).near) draw(node);
}

function refreshAll() {
  for (const node of plots.keys()) refresh(node);
}

function zoom(steps) {
  view.steps = steps;
  byId("reset").hidden = !steps;
  refreshAll();
}

// The cards of the curves

function gatherCharts() {
  const charts = new Map();
  for (const run of runs) {
    for (const curve of run.curves) {
      const { name, kind, unit } = curve;
      const id = `${kind} ${name}`;
      if (!charts.has(id)) charts.set(id, { name, kind, unit, log: false, lines: [] });
      charts.get(id).lines.push({ run, curve });
    }
  }
  const all = [...charts.values()];
  const metrics = all.filter(({ kind }) => kind === "metric");
  return [...new Set([
    ...metrics.filter(({ name }) => name === "loss"),
    ...all.filter(({ kind }) => kind === "throughput").slice(0, 1),
    ...metrics.filter(({ name }) => TELLING.test(name)),
    ...KINDS.flatMap((kind) => all.filter((chart) => chart.kind === kind)),
  ])];
}

function figureTable({ lines, unit, kind }) {
  // The last step's speed says little: it often holds an evaluation.
  const speed = SPEEDS.includes(kind);
  const rows = lines.map(({ run, curve }) => {
    const numbers = sorted(curve.values.filter((value) => typeof value === "number"));
    const figures = [speed ? curve.mean : curve.values.at(-1), numbers[0], numbers.at(-1)];
    const cells = figures.map((value) => element("td", "", figure(value, unit)));
    return element("tr", "", key("th", run), ...cells);
  });
  const note = lines.some(({ curve }) => thinned(curve)) ? "thinned" : "";
  const heads = [note, speed ? "mean" : "last", "min", "max"].map((head) => element("th", "", head));
  if (note) heads[0].title = "Of each stretch of steps, the lowest and the highest value are drawn.";
  const head = element("thead", "", element("tr", "", ...heads));
  return element("table", "numbers", head, element("tbody", "", ...rows));
}

function chartCard(chart) {
  const plot = element("div", "drawing");
  const log = toggle(element("button", "", "log"), false, (pressed) => {
    chart.log = pressed;
    refresh(plot);
  });
  const wide = toggle(element("button", "", "wide"), false, (pressed) => {
    card.classList.toggle("wide", pressed);
    card.scrollIntoView({ block: "nearest" });
  });
  const header = element("header", "", element("h3", "", chart.name), log, wide);
  const card = element("article", "card chart", header, plot, figureTable(chart));
  addPlot(plot, () => curvePlot(chart));
  return card;
}

function showCharts(charts) {
  const wanted = byId("filter").value.trim().toLowerCase();
  const matching = charts.filter(({ name }) => name.toLowerCase().includes(wanted));
  const shown = new Set(view.everything ? matching : matching.slice(0, FIRST_CHARTS));
  for (const chart of charts) chart.card.hidden = !shown.has(chart);
  byId("more").hidden = shown.size === matching.length;
  byId("more").textContent = `Show all ${matching.length.toLocaleString("en")} charts`;
}

function addControls(charts) {
  const change = (apply) => (pressed) => {
    apply(pressed);
    refreshAll();
  };
  for (const run of runs.length > 1 ? runs : []) {
    const show = change((pressed) => view.hiddenRuns[pressed ? "delete" : "add"](run));
    byId("runs").append(toggle(key("button", run), true, show));
  }
  toggle(byId("smooth"), view.smooth, change((pressed) => (view.smooth = pressed)));
  byId("reset").onclick = () => zoom(null);
  byId("filter").oninput = () => showCharts(charts);
  byId("more").onclick = () => {
    view.everything = true;
    showCharts(charts);
  };
  matchMedia("(prefers-color-scheme: dark)").onchange = refreshAll;
}

function main() {
  const charts = [];
  for (const chart of gatherCharts()) {
    const section = chart.kind === "resource" ? "#resources" : "#curves";
    const card = document.querySelector(`${section} .cards`).appendChild(chartCard(chart));
    if (section === "#curves") charts.push({ name: chart.name, card });
  }
  const timed = runs.filter((run) => run.phases.seconds.length);
  document.querySelectorAll(".phases").forEach((card, index) => {
    addPlot(card.querySelector(".drawing"), () => phasePlot(timed[index], card));
  });
  for (const link of document.querySelectorAll("nav a")) {
    link.hidden = !document.querySelector(`${link.hash} .card`);
  }
  addControls(charts);
  showCharts(charts);
  // What is not behind the button is drawn at once, so that it is there when the page is printed.
  for (const node of plots.keys()) draw(node);
}

main();
