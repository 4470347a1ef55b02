// Puts the charts on the page, and keeps them up with the table, the zoom, the screen and the printer.

const FIRST_CHARTS = 12; // The rest wait behind a button, so that a page of hundreds opens at once.
const KINDS = ["metric", "throughput", "time", "timer", "resource"];
const CONFIG = { displayModeBar: false, showTips: false, doubleClick: false };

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
  const [traces, look, note = ""] = plots.get(node).content();
  plots.get(node).stale = false;
  node.parentNode.querySelector(":scope > .note")?.replaceChildren(note);
  Plotly.react(node, traces, { ...look, width: node.clientWidth, height: node.clientHeight }, CONFIG);
  if (!first) return;
  node.on("plotly_doubleclick", () => zoom(null));
  node.on("plotly_relayout", (change) => {
    if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) zoom([...node.layout.xaxis.range]);
  });
  node.on("plotly_unhover", () => highlight());
  node.on("plotly_hover", ({ points }) => {
    const run = runs[points[0].data.meta];
    if (!run || node.layout.hovermode !== "closest") return;
    highlight(run);
    reveal(run);
  });
}

function refresh(node) {
  plots.get(node).stale = true;
  if (plots.get(node).near) draw(node);
}

function refreshAll() {
  for (const node of plots.keys()) refresh(node);
}

function zoom(range) {
  view.range = range;
  byId("reset").hidden = !range;
  refreshAll();
}

// Scales the range in view about its middle, and moves it by a share of its width.
function nudge(scale, shift) {
  const [low, high] = extent(selected().filter(hasAxis).flatMap((run) => run.curves.map((curve) => ({ run, curve }))));
  const [from, to] = view.range ?? [low, high];
  const width = (to - from) * scale;
  const start = Math.max(low, Math.min((from + to - width) / 2 + shift * width, high - width));
  zoom(width > 0 && width < high - low ? [start, start + width] : null);
}

function setPrinting(printing) {
  document.documentElement.classList.toggle("printing", printing);
  // A table cannot scroll on paper, so a wide one is made smaller.
  for (const wide of all(".scroll > table")) {
    wide.style.zoom = "";
    const share = wide.parentNode.clientWidth / wide.offsetWidth;
    if (printing && share < 1) wide.style.zoom = 0.92 * share; // Borders and boxes shrink less than text.
  }
  for (const node of plots.keys()) (printing ? draw : refresh)(node);
}

// The cards of the curves

function gatherCharts() {
  const charts = new Map();
  for (const run of runs) {
    for (const curve of run.curves) {
      const { chart: name = curve.name, kind, unit, lead = Infinity } = curve;
      const id = `${kind} ${name}`;
      if (!charts.has(id)) charts.set(id, { name, kind, unit, lead, log: false, lines: [] });
      charts.get(id).lines.push({ run, curve });
    }
  }
  return [...charts.values()].sort((a, b) => a.lead - b.lead || KINDS.indexOf(a.kind) - KINDS.indexOf(b.kind));
}

function figureTable({ lines, unit, kind }) {
  // The last step's speed says little: it often holds an evaluation.
  const speed = SPEEDS.includes(kind);
  const rows = lines.map(({ run, curve }) => {
    const numbers = sorted(curve.values.filter((value) => typeof value === "number"));
    const figures = [speed ? curve.mean : curve.values.at(-1), numbers[0], numbers.at(-1)];
    const cells = figures.map((value) => element("td", "", figure(value, unit)));
    const name = curve.chart ? `${run.label}: ${curve.name}` : run.label;
    return element("tr", "", key("th", name, `var(--color-${run.index})`), ...cells);
  });
  const note = lines.some(({ curve }) => thinned(curve)) ? "thinned" : "";
  const heads = [note, speed ? "mean" : "last", "min", "max"].map((head) => element("th", "", head));
  if (note) heads[0].title = "Of each stretch of steps, the lowest and the highest value are drawn.";
  const head = element("thead", "", element("tr", "", ...heads));
  return element("table", "numbers", head, element("tbody", "", ...rows));
}

function plotCard(kind, title, content, ...buttons) {
  const plot = element("div", "drawing");
  addPlot(plot, content);
  const header = element("header", "", element("h3", "", title), ...buttons);
  return element("article", `card ${kind}`, header, plot, element("p", "note"));
}

function addChart(chart) {
  const log = toggle(element("button", "", "log"), false, (pressed) => {
    chart.log = pressed;
    refresh(chart.card.querySelector(".drawing"));
  });
  const wide = toggle(element("button", "", "wide"), false, (pressed) => {
    chart.card.classList.toggle("wide", pressed);
    chart.card.scrollIntoView({ block: "nearest" });
  });
  chart.card = plotCard("chart", chart.name, () => curvePlot(chart), log, wide);
  chart.card.querySelector("h3").title = [...new Set(chart.lines.map(({ curve }) => curve.name))].join(", ");
  document.querySelector(`${chart.kind === "resource" ? "#resources" : "#curves"} .cards`).append(chart.card);
}

function showCharts() {
  const wanted = byId("filter").value.trim().toLowerCase();
  const curves = charts.filter(({ kind }) => kind !== "resource");
  const names = ({ name, card }) => `${name} ${card.querySelector("h3").title}`.toLowerCase();
  const matching = curves.filter((chart) => names(chart).includes(wanted));
  const shown = new Set(view.allCharts ? matching : matching.slice(0, FIRST_CHARTS));
  for (const chart of curves) chart.card.hidden = !shown.has(chart);
  byId("more").hidden = shown.size === matching.length;
  byId("more").textContent = `Show all ${matching.length.toLocaleString("en")} charts`;
}

// Shows the cards and the columns of settings of the table's first few runs, in its order.
function showDetails(shown) {
  const detailed = view.allCards ? shown : shown.slice(0, FEW_RUNS);
  for (const run of runs) {
    const own = all(`.run-${run.index}, .settings tr > :nth-child(${run.index + 2})`);
    for (const node of own) node.hidden = !detailed.includes(run);
    for (const node of own) node.style.order = detailed.indexOf(run);
  }
  byId("details").hidden = detailed.length === shown.length;
  byId("details").textContent = `The table's first ${FEW_RUNS} runs, from here on. Show all ${shown.length}`;
}

function update() {
  const shown = selected();
  paint();
  if (runs.length > 1) updateTable();
  showDetails(shown);
  for (const chart of charts) {
    const lines = shown.flatMap((run) => chart.lines.filter((line) => line.run === run));
    chart.card.querySelector("table")?.remove();
    if (lines.length && lines.length <= FEW_RUNS) chart.card.append(figureTable({ ...chart, lines }));
  }
  byId("axis").value = xAxis();
  byId("plotted").textContent = plottedResult()?.head;
  refreshAll();
}

function addControls() {
  const axes = ["time", "samples"].filter((axis) => runs.some((run) => run.axes[axis].steps.length));
  choice(byId("axis"), ["step", ...axes].map((axis) => [axis, `By ${axis}`]), "step", (x) => {
    view.range = null;
    byId("reset").hidden = true;
    choose({ x });
  });
  toggle(byId("smooth"), view.smooth, (pressed) => {
    view.smooth = pressed;
    refreshAll();
  });
  const moves = { earlier: [1, -0.5], later: [1, 0.5], nearer: [0.5, 0], further: [2, 0] };
  for (const [id, move] of Object.entries(moves)) byId(id).onclick = () => nudge(...move);
  byId("reset").onclick = () => zoom(null);
  byId("filter").oninput = showCharts;
  byId("more").onclick = () => {
    view.allCharts = true;
    showCharts();
  };
  byId("details").onclick = () => {
    view.allCards = true;
    showDetails(selected());
  };
  for (const link of all("nav a")) {
    link.hidden = !document.querySelector(`${link.hash} .card`);
    link.onclick = (event) => {
      event.preventDefault(); // Following the link would replace what the address keeps.
      document.querySelector(link.hash).scrollIntoView();
    };
  }
  onhashchange = () => {
    chosen = new URLSearchParams(location.hash.slice(1));
    update();
  };
  onbeforeprint = () => setPrinting(true);
  onafterprint = () => setPrinting(false);
  matchMedia("(prefers-color-scheme: dark)").onchange = refreshAll;
}

const charts = gatherCharts();
charts.forEach(addChart);
if (runs.length > 1) addTable();
for (const argument of table.plotted.map(columnOf)) {
  document.querySelector("#results .cards").append(plotCard("result", argument.head, () => resultPlot(argument)));
}
for (const run of runs) {
  const card = document.querySelector(`.run-${run.index} > .phases`);
  if (card) addPlot(card.querySelector(".drawing"), () => phasePlot(run, card));
}
addControls();
showCharts();
update();
