// What plotly is given: traces and layouts, from the points that data.py chose.

const DOTTED_POINTS = 25; // A curve with no more than this shows each as a dot.
const FEWEST_MEANS = 20; // Fewer would misdraw a curve's shape.
const LARGEST = 1e300; // plotly silently drops values near the largest float.
const SPEEDS = ["throughput", "time"];

const view = { range: null, smooth: true, allCharts: false, allCards: false };
const thinned = (curve) => curve.steps.length < curve.count;
const drawable = (value) => typeof value === "number" && Math.abs(value) < LARGEST;
const inRange = (x) => !view.range || (x >= view.range[0] && x <= view.range[1]);
const xAxis = () => (["time", "samples"].includes(chosen.get("x")) ? chosen.get("x") : "step");
const hasAxis = (run) => xAxis() === "step" || run.axes[xAxis()].steps.length > 0;

// Where a step lies on the chosen axis: between the nearest two for which the page has that.
function place(run, step) {
  if (xAxis() === "step") return step;
  const { steps, values } = run.axes[xAxis()];
  let [low, high] = [0, steps.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    [low, high] = steps[middle] <= step ? [middle, high] : [low, middle];
  }
  const share = Math.min(Math.max((step - steps[low]) / (steps[high] - steps[low] || 1), 0), 1);
  return values[low] + share * (values[high] - values[low]);
}

function extent(lines) {
  const ends = lines.flatMap(({ run, curve }) => [curve.steps[0], curve.steps.at(-1)].map((s) => place(run, s)));
  return [Math.min(...ends), Math.max(...ends)];
}

function layout(unit, ends) {
  const [from, to] = view.range ?? ends;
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
      ...(view.range && { range: [...view.range] }),
      ...(xAxis() !== "time" && to - from < 6 && { dtick: 1, tickformat: ",d" }), // There is no step 1.5.
      ...(xAxis() === "time" && timeTicks(from, to)),
      type: "linear",
      showgrid: false,
      linecolor: color("--line"),
      hoverformat: ",d",
      unifiedhovertitle: { text: xAxis() === "time" ? "%{x:,d} s" : `${xAxis()} %{x:,d}` },
      spikecolor: color("--muted"),
      spikethickness: 1,
    },
    yaxis: { ...axis, ...units, fixedrange: true, ticklabelstandoff: 4 },
  };
}

function timeTicks(from, to) {
  const [unit, size] = [["h", 3600], ["min", 60]].find(([, own]) => to - from >= 3 * own) ?? ["s", 1];
  const rough = (to - from || 1) / size / 5;
  const stride = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((n) => n >= rough);
  const ticks = [0, 1, 2, 3, 4, 5, 6].map((n) => (Math.floor(from / size / stride) + n) * stride);
  return { tickvals: ticks.map((n) => n * size), ticktext: ticks.map((n) => `${Number(n.toPrecision(9))} ${unit}`) };
}

// Whether one label can give every run's value at a step. If not, it names the nearest point.
function shareSteps(lines) {
  const longest = lines.reduce((a, { curve }) => (curve.steps.length > a.length ? curve.steps : a), []);
  const comparable = xAxis() === "step" && lines.length <= FEW_RUNS;
  return comparable && lines.every(({ curve }) => !thinned(curve) && curve.steps.every((s, i) => s === longest[i]));
}

// The means whose whole stretch is in view. One that reaches beyond could lie off the values there.
function visibleMeans({ run, curve }) {
  const x = curve.middles.map((step) => place(run, step));
  const kept = [...x.keys()].filter((i) => inRange(x[i - 1] ?? -Infinity) && inRange(x[i + 1] ?? Infinity));
  if (!view.smooth || kept.length < FEWEST_MEANS) return null;
  return { x: kept.map((i) => x[i]), y: kept.map((i) => curve.means[i]), customdata: kept.map((i) => curve.middles[i]) };
}

function curveTraces({ run, curve }, together, crowded) {
  const ink = inkOf(run);
  const label = (value, where = "at") =>
    together ? value : `<b>${value}</b> ${where} step %{customdata:,d}<br>%{fullData.name}<extra></extra>`;
  const value = curve.unit ? `%{y:.4~s}${curve.unit}` : "%{y:,.6~g}";
  const x = curve.steps.map((step) => place(run, step));
  const y = curve.values.map((own) => (drawable(own) ? own : null));
  const smooth = visibleMeans({ run, curve });
  // A line cannot show a value that has no neighbour.
  const dots = y.map((_, i) => y.length <= DOTTED_POINTS || (y[i - 1] ?? y[i + 1] ?? null) === null);
  const off = [...y.keys()].filter((i) => y[i] === null);
  // Among many runs, the nearest faint point is seldom of the line that the reader points at.
  const byMeans = smooth && crowded;
  const logged = {
    x, y, customdata: curve.steps,
    mode: dots.some((dot, i) => dot && y[i] !== null) ? "lines+markers" : "lines",
    line: { color: ink, width: smooth ? 1 : 1.6 },
    marker: { color: ink, opacity: 1, size: dots.map((dot) => (dot ? 6 - 2 * crowded : 0)), line: { width: 0 } },
    opacity: byMeans ? 0.1 : smooth ? 0.35 : 1,
    ...(byMeans ? { hoverinfo: "skip" } : { hovertemplate: label(value) }),
  };
  const means = smooth && {
    ...smooth, mode: "lines", line: { color: ink, width: 1.8 },
    ...(byMeans ? { hovertemplate: label(value, "on average around") } : { hoverinfo: "skip" }),
  };
  const crosses = {
    x: off.map((i) => x[i]), y: off.map(() => 0.96), yaxis: "y2", customdata: off.map((i) => curve.steps[i]),
    text: off.map((i) => `${curve.values[i]}`), hovertemplate: label("%{text}"),
    mode: "markers", marker: { symbol: "x", size: 8, color: ink },
  };
  return [logged, means, off.length && crosses].filter(Boolean).map((trace, n) => ({ ...trace, ...owner(run, n) }));
}

// plotly makes a class of the uid, by which `highlight` finds a run's traces.
const owner = (run, part) => ({ name: literal(run.label), meta: run.index, uid: `run${run.index}-${part}` });

// plotly would not fit the axis to a zoom by itself, and prints a log axis's ticks over each other.
function yScale(values, log) {
  const ends = sorted(log ? values.filter((value) => value > 0).map(Math.log10) : values);
  const span = ends.at(-1) - ends[0];
  let range = (log || view.range) && span > 0 ? [ends[0] - span / 12, ends.at(-1) + span / 12] : undefined;
  // Around a constant, plotly would take 1 on either side, or only the rounding errors of its means.
  if (!log && span === 0 && ends[0]) range = sorted([0, 2 * ends[0]]);
  const dtick = span > 2 ? Math.ceil(span / 5) : "D2"; // D2 is 1, 2 and 5.
  return { type: log ? "log" : "linear", range, minorloglabels: "complete", ...(log && span > 0.8 && { dtick }) };
}

// A dotted line at the step of each finding about this chart.
function findingLines(chart, lines) {
  return lines.flatMap(({ run, curve }) =>
    run.marks.filter(([, metric]) => (SPEEDS.includes(chart.kind) ? !metric : metric === curve.name)).map(([step]) => ({
      type: "line", x0: place(run, step), x1: place(run, step), yref: "paper", y0: 0, y1: 1,
      line: { color: inkOf(run), width: 1, dash: "dot" },
    })),
  );
}

// Returns traces, a layout, and a note on what they leave out.
function curvePlot(chart) {
  const wanted = selected().flatMap((run) => chart.lines.filter((line) => line.run === run));
  const lines = wanted.filter(({ run }) => hasAxis(run)).reverse(); // The table's first run lies on top.
  const look = layout(chart.unit, extent(lines));
  const values = lines.flatMap(({ run, curve }) =>
    curve.values.filter((value, i) => drawable(value) && inRange(place(run, curve.steps[i]))));
  const together = shareSteps(lines);
  Object.assign(look.yaxis, yScale(values, chart.log), {
    rangemode: SPEEDS.includes(chart.kind) ? "tozero" : "normal",
    visible: values.length > 0,
    // A rate reads well as 20k, but a learning rate does not as 20µ.
    exponentformat: values.some((value) => Math.abs(value) >= 1000) ? "SI" : "e",
  });
  look.yaxis2 = { overlaying: "y", range: [0, 1], visible: false, fixedrange: true };
  look.shapes = findingLines(chart, lines);
  if (!together) look.hovermode = "closest";
  const notes = [
    chart.log && values.some((value) => value <= 0) && "Values at or below 0 are not on a log axis.",
    lines.length < wanted.length && `Not drawn: ${wanted.length - lines.length} without ${xAxis()}.`,
    lines.length > FEW_RUNS && lines.some(({ curve }) => thinned(curve)) && "thinned",
  ];
  const traces = lines.flatMap((line) => curveTraces(line, together, lines.length > FEW_RUNS));
  return [traces, look, notes.filter(Boolean).join(" ")];
}

function phasePlot(run, card) {
  const { ends, spans, seconds } = run.phases;
  const keys = card.querySelectorAll("tbody .key");
  const edge = (step) => (xAxis() === "step" ? step + 0.5 : hasAxis(run) ? place(run, step) : NaN);
  const [from, to] = [ends.map((end, i) => edge(end - spans[i])), ends.map(edge)];
  const traces = seconds.map(([name, y], index) => ({
    type: "bar", name: literal(name), y,
    x: to.map((end, i) => (from[i] + end) / 2),
    width: to.map((end, i) => end - from[i]),
    marker: { color: getComputedStyle(keys[index], "::before").backgroundColor, line: { width: 0 } },
    hovertemplate: "%{y:.3~s}s",
  }));
  const look = { ...layout("s", [from[0], to.at(-1)]), barmode: "stack", bargap: 0 };
  look.xaxis.unifiedhovertitle.text = `around ${look.xaxis.unifiedhovertitle.text}`;
  return [traces, look];
}

// The figure that the table is sorted by, or else the result.
const plottedResult = () => (sortColumn().way ? sortColumn() : columnOf(table.result));

// A dot for each run: the value of an argument against the result.
function resultPlot(argument) {
  const [result, texts] = [plottedResult(), levels(argument)];
  const isScale = texts.length > PALETTE && !argument.numbers.includes(null);
  const lines = selected().filter((run) => drawable(result.numbers[run.index]));
  const traces = lines.map((run) => ({
    ...owner(run, 0), mode: "markers", marker: { color: inkOf(run), size: 9, opacity: 0.8 },
    // Dots of one value are set a little apart, so that equal results do not hide each other.
    x: [isScale ? argument.numbers[run.index] : texts.indexOf(argument.texts[run.index]) + ((run.index % 5) - 2) / 25],
    y: [result.numbers[run.index]], text: [literal(argument.texts[run.index])],
    hovertemplate: "<b>%{y:,.6~g}</b> with %{text}<br>%{fullData.name}<extra></extra>",
  }));
  const look = { ...layout("", [0, 1]), hovermode: "closest", dragmode: false };
  const [low, high] = [Math.min(...argument.numbers), Math.max(...argument.numbers)];
  const ticks = { tickvals: [...texts.keys()], ticktext: texts.map(literal), range: [-0.5, texts.length - 0.5] };
  const scale = low > 0 && high >= 30 * low ? { type: "log", dtick: Math.ceil(Math.log10(high / low) / 5) } : {};
  look.xaxis = { ...look.yaxis, showgrid: false, linecolor: color("--line"), exponentformat: "e", ...(isScale ? scale : ticks) };
  const lacking = selected().length - lines.length;
  return [traces, look, lacking ? `Not drawn: ${lacking} without a value.` : ""];
}
