// Text from a log reaches the page only as text nodes, and reaches plotly, whose labels are a kind
// of HTML, only through `literal`. The page joins text.js, runs.js, plots.js and report.js.
"use strict";

const byId = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const sorted = (numbers) => [...numbers].sort((a, b) => a - b);
const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

function literal(text) {
  const short = text.length > 40 ? `${text.slice(0, 19)}…${text.slice(-20)}` : text;
  return short.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function element(name, className, ...children) {
  const made = Object.assign(document.createElement(name), { className });
  made.append(...children);
  return made;
}

function key(name, label, ink) {
  const made = Object.assign(element(name, "key", label), { title: label });
  made.style.setProperty("--color", ink);
  return made;
}

// Fills a select from [value, label] pairs.
function choice(select, options, value, changed) {
  select.append(...options.map(([own, label]) => new Option(label, own, false, own === value)));
  select.onchange = () => changed(select.value);
  return select;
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
