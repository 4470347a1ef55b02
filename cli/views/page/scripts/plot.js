// `h("chart-plot", { plot, lit })` draws a plot. uPlot gives it axes, a cursor and the drag that
// zooms. The marks are painted here, because uPlot's series must share their x values.
//
// A plot has axes `x` and `y` (see `ticks`), `marks`, and perhaps `onzoom(range)` and
// `describe(x, distance)`, which returns the `tip` for a place and the `id` of the nearest run.

import { render } from "dom.js";
import { ticks } from "numbers.js";
import { light, passing } from "state.js";

const FAR = 1e5; // A canvas drops a line to a point much further out than this.
const FADED = 0.14;
const LETTER_WIDTH = 6.6;

// Each gets the canvas in CSS pixels, a mark, and the functions from values to pixels.
const PAINTERS = {
  line(pen, { x, y, width }, X, Y) {
    y.forEach((value, i) => value !== null && pen[i && y[i - 1] !== null ? "lineTo" : "moveTo"](X(x[i]), Y(value)));
    pen.lineWidth = width;
    pen.stroke();
  },
  band(pen, { x, low, high }, X, Y) {
    x.forEach((place, i) => pen.lineTo(X(place), Y(high[i])));
    for (let i = x.length - 1; i >= 0; i--) pen.lineTo(X(x[i]), Y(low[i]));
    pen.fill();
  },
  dots(pen, { x, y, radius }, X, Y) {
    x.forEach((place, i) => {
      pen.moveTo(X(place) + radius, Y(y[i]));
      pen.arc(X(place), Y(y[i]), radius, 0, 2 * Math.PI);
    });
    pen.fill();
  },
  bars(pen, { from, to, low, high }, X, Y) {
    const edge = (place) => Math.round(X(place));
    from.forEach((left, i) => pen.rect(edge(left), Y(high[i]), edge(to[i]) - edge(left), Y(low[i]) - Y(high[i])));
    pen.fill();
  },
  rule(pen, { x }, X, Y, { top, height }) {
    pen.setLineDash([2, 3]);
    pen.moveTo(X(x), top);
    pen.lineTo(X(x), top + height);
    pen.stroke();
  },
  // Signs that would touch are left out, so that they do not run together into a bar.
  signs(pen, { x, sign, row }, X, Y, { left, top, width, height }) {
    Object.assign(pen, { font: "bold 11px sans-serif", textAlign: "center", textBaseline: "middle" });
    let last = -Infinity;
    for (const place of x.map(X)) {
      if (Math.abs(place - last) < 28) continue;
      last = place;
      pen.fillText(sign, Math.min(Math.max(place, left + 5), left + width - 5), row < 0 ? top + height - 6 : top + 6 + 11 * row);
    }
  },
};

const resizes = new ResizeObserver((entries) => entries.forEach(({ target }) => target.draw()));
const tip = document.getElementById("tip");
const cssColor = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);

customElements.define("chart-plot", class extends HTMLElement {
  #given = {};
  #chart = null;
  #shape = "";
  #isPointedAt = false;

  get plot() {
    return this.#given.plot;
  }

  set plot(plot) {
    this.#change({ plot });
  }

  set lit(lit) {
    this.#change({ lit });
  }

  // The labels of the axes, which a canvas keeps from a screen reader.
  labels = { x: [], y: [] };

  connectedCallback() {
    resizes.observe(this);
  }

  disconnectedCallback() {
    resizes.unobserve(this);
    this.#leave();
    this.#chart?.destroy();
    this.#chart = null;
  }

  #change(changes) {
    Object.assign(this.#given, changes);
    queueMicrotask(() => this.draw());
  }

  draw() {
    const [{ plot }, width, height] = [this, this.clientWidth, this.clientHeight];
    if (!plot || !width) return;
    const shape = JSON.stringify([plot.x.isLog, plot.y.isLog, Boolean(plot.onzoom)]);
    if (!this.#chart || shape !== this.#shape) {
      this.#chart?.destroy();
      [this.#chart, this.#shape] = [this.#create(width, height), shape];
    }
    if (width !== this.#chart.width || height !== this.#chart.height) this.#chart.setSize({ width, height });
    this.#chart.setData([plot.x.range, plot.y.range]);
  }

  #create(width, height) {
    const scale = (name) => ({ time: false, distr: this.plot[name].isLog ? 3 : 1, range: () => this.plot[name].range });
    const chart = new uPlot({
      width, height,
      padding: [8, 14, 0, 0],
      legend: { show: false },
      series: [{}, { paths: () => null, points: { show: false } }],
      scales: { x: scale("x"), y: scale("y") },
      axes: [this.#axis("x"), this.#axis("y")],
      cursor: { y: false, points: { show: false }, drag: { x: Boolean(this.plot.onzoom), setScale: false, dist: 5 } },
      hooks: { draw: [() => this.#paint()], setSelect: [() => this.#zoom()] },
    }, [this.plot.x.range, this.plot.y.range], this);
    chart.over.onpointermove = chart.over.onpointerdown = (event) => this.#point(event);
    chart.over.onpointerleave = chart.over.onpointercancel = (event) => (event.type === "pointerleave" && event.pointerType === "touch") || this.#leave();
    chart.over.ondblclick = () => this.plot.onzoom?.(null);
    chart.over.onclick = (event) => this.#point(event)?.open?.();
    return chart;
  }

  #axis(name) {
    const isX = name === "x";
    const chosenTicks = () => {
      const most = Math.max(Math.floor(isX ? this.clientWidth / 60 : this.clientHeight / 30), 2);
      return this.plot[name].ticks ?? ticks(this.plot[name], most);
    };
    return {
      font: `11px ${getComputedStyle(this).fontFamily}`,
      stroke: () => cssColor("--muted"),
      grid: { show: !isX, stroke: () => cssColor("--grid"), width: 1 },
      ticks: { show: isX, stroke: () => cssColor("--line"), width: 1, size: 4 },
      border: { show: isX, stroke: () => cssColor("--line"), width: 1 },
      gap: isX ? 4 : 7,
      size: (_, labels) => (isX ? 24 : 12 + LETTER_WIDTH * Math.max(3, ...(labels ?? []).map((label) => label.length))),
      incrs: [Number.MAX_VALUE], // uPlot draws no axis unless one of these fits.
      space: 0,
      splits: () => chosenTicks().map(([value]) => value),
      filter: (_, splits) => splits,
      values: () => (this.labels[name] = chosenTicks().map(([, label]) => label)),
    };
  }

  #toPixels(name) {
    return (value) => Math.min(Math.max(this.#chart.valToPos(value, name, true) / uPlot.pxRatio, -FAR), FAR);
  }

  #paint() {
    const { ctx: pen, bbox } = this.#chart;
    const { plot, lit } = this.#given;
    const box = Object.fromEntries(Object.entries(bbox).map(([side, pixels]) => [side, pixels / uPlot.pxRatio]));
    const fades = lit && plot.marks.some((mark) => mark.id === lit);
    for (const mark of fades ? plot.marks.toSorted((a, b) => (a.id === lit) - (b.id === lit)) : plot.marks) {
      pen.save();
      pen.scale(uPlot.pxRatio, uPlot.pxRatio);
      pen.beginPath();
      pen.rect(box.left - 4, box.top, box.width + 8, box.height + 1);
      pen.clip();
      pen.beginPath();
      const ink = mark.ink.startsWith("--") ? cssColor(mark.ink) : mark.ink;
      const globalAlpha = (mark.opacity ?? 1) * (fades && mark.id !== lit ? FADED : 1);
      Object.assign(pen, { strokeStyle: ink, fillStyle: ink, globalAlpha, lineWidth: 1, lineJoin: "bevel" });
      PAINTERS[mark.kind](pen, mark, this.#toPixels("x"), this.#toPixels("y"), box);
      pen.restore();
    }
  }

  #zoom() {
    const { left, width } = this.#chart.select;
    this.#chart.setSelect({ left: 0, width: 0, top: 0, height: 0 }, false);
    if (width) this.plot.onzoom([left, left + width].map((pixel) => this.#chart.posToVal(pixel, "x")));
  }

  #point(event) {
    const chart = this.#chart;
    const { left, top } = chart.over.getBoundingClientRect();
    const [across, down] = [event.clientX - left, event.clientY - top];
    const distance = (x, y) => Math.hypot(chart.valToPos(x, "x") - across, y === null ? 1e3 : chart.valToPos(y, "y") - down);
    const found = this.plot.describe?.(chart.posToVal(across, "x"), distance);
    this.#isPointedAt = true;
    light(found?.id ?? null);
    render(tip, [found?.tip]);
    const fitsRight = event.clientX + 20 + tip.offsetWidth < innerWidth;
    tip.style.left = `${Math.max(fitsRight ? event.clientX + 18 : event.clientX - 18 - tip.offsetWidth, 4)}px`;
    tip.style.top = `${Math.max(Math.min(event.clientY + 18, innerHeight - tip.offsetHeight - 8), 4)}px`;
    return found;
  }

  #leave() {
    if (!this.#isPointedAt) return;
    this.#isPointedAt = false;
    render(tip, []);
    if (passing.lit) light(null);
  }
});

addEventListener("scroll", () => render(tip, []), { capture: true, passive: true });
