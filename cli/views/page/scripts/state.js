// What the reader has chosen lives after the # of the address, so that reload, Back and a pasted
// link restore it. Every change, of that or of the data, ends in `redraw`.

let choices = new URLSearchParams(location.hash.slice(1));
let [draw, isDue, adjusting] = [() => {}, false, null];

export const chosen = (name) => choices.get(name);
export const allChosen = (name) => choices.getAll(name);

// What is not worth a place in the address.
export const passing = { lit: null, printing: false };

export function link(changes) {
  const changed = new URLSearchParams(choices);
  for (const [name, values] of Object.entries(changes)) {
    changed.delete(name);
    for (const value of [values].flat()) if (value || value === 0) changed.append(name, value);
  }
  return `#${changed}`;
}

// Typing, or dragging a slider, is `gradual`, and makes one entry in the history.
export function choose(changes, { gradual = false } = {}) {
  const [address, names] = [link(changes), Object.keys(changes).join()];
  choices = new URLSearchParams(address.slice(1));
  redraw();
  history[gradual && adjusting === names ? "replaceState" : "pushState"](null, "", address);
  adjusting = gradual ? names : null;
}

// Puts a value into the list under a name, or takes it out.
export function include(name, value, isIn) {
  choose({ [name]: [...allChosen(name).filter((other) => other !== value), isIn && value] });
}

export function start(drawPage) {
  draw = drawPage;
  onhashchange = () => {
    [choices, adjusting] = [new URLSearchParams(location.hash.slice(1)), null];
    passing.lit = null;
    redraw();
  };
  onbeforeprint = onafterprint = (event) => {
    passing.printing = event.type === "beforeprint";
    draw();
  };
  darkSystem.onchange = redraw;
  redraw();
}

export function redraw() {
  if (isDue) return;
  isDue = true;
  requestAnimationFrame(() => {
    isDue = false;
    draw();
  });
}

// Points at a run or a group, whose lines then stand out.
export function light(id) {
  if (passing.lit !== id) redraw();
  passing.lit = id;
}

const darkSystem = matchMedia("(prefers-color-scheme: dark)");
export const isDark = () => !passing.printing && (chosen("theme") ? chosen("theme") === "dark" : darkSystem.matches);

// Only what is near the screen is asked for and drawn.

const near = new Set();
const observer = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      if (isIntersecting) near.add(target.watched);
      else near.delete(target.watched);
    }
    redraw();
  },
  { rootMargin: "200px" },
);

export const isNear = (id) => passing.printing || near.has(id);

// `h("watched-card", { watched: id })` makes `isNear(id)` tell where that card is.
customElements.define("watched-card", class extends HTMLElement {
  connectedCallback() {
    observer.observe(this);
  }

  disconnectedCallback() {
    observer.unobserve(this);
    near.delete(this.watched);
  }
});

const remembered = new Map();

// Calls `make` again only when one of its inputs is another.
export function memo(key, inputs, make) {
  const last = remembered.get(key);
  if (last?.inputs.length !== inputs.length || inputs.some((input, i) => input !== last.inputs[i])) {
    remembered.set(key, { inputs, value: make() });
  }
  return remembered.get(key).value;
}
