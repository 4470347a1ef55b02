// The table of runs, and what it decides: which runs are drawn, in which order and colours.

const PALETTE = 10; // As many as report.css defines.
const FEW_RUNS = 4; // So many get cards of their own, and their figures under each chart.

const runs = JSON.parse(byId("plots").textContent).map((run, index) => ({ ...run, index }));
const table = JSON.parse(byId("table").textContent);
const columnOf = (name) => table.columns.find((column) => column.key === name);

// What the reader has chosen is kept after the # of the address, so that a link restores it.
let chosen = new URLSearchParams(location.hash.slice(1));
const filterOf = (column) => chosen.get(`where.${column.key}`);
const sortColumn = () => columnOf(chosen.get("sort")) ?? columnOf(table.result) ?? table.columns[0];
const passes = (run) => table.columns.every((c) => [null, c.texts[run.index]].includes(filterOf(c)));
const isHidden = (run) => chosen.getAll("hide").includes(run.label);
const inOrder = () => sortColumn().orders[Number(chosen.has("reverse"))].map((index) => runs[index]);
const selected = () => inOrder().filter((run) => passes(run) && !isHidden(run));
const inkOf = (run) => color(`--color-${run.index}`);
// A column's distinct texts, in the order of their values.
const levels = (column) => [...new Set(column.orders[0].map((index) => column.texts[index]))];

function choose(changes) {
  for (const [name, values] of Object.entries(changes)) {
    chosen.delete(name);
    for (const value of [values].flat().filter(Boolean)) chosen.append(name, value);
  }
  history.replaceState(null, "", `#${chosen}`);
  update();
}

function paint() {
  const column = columnOf(chosen.get("color") ?? table.color) ?? table.columns[0];
  const byRun = column === table.columns[0];
  const texts = byRun ? column.texts : levels(column);
  const inks = texts.map((_, place) => {
    if (texts.length <= PALETTE) return `var(--run-${place})`;
    // An argument's values go from blue to red. Runs go round the hues, dark and light in turn.
    const share = place / texts.length;
    return byRun ? `hsl(${Math.round(360 * share)}, 70%, ${place % 2 ? 36 : 58}%)`
      : `hsl(${Math.round(240 * (1 - share))}, 75%, 46%)`;
  });
  column.texts.forEach((text, index) => {
    document.documentElement.style.setProperty(`--color-${index}`, inks[texts.indexOf(text)]);
  });
  const legend = byRun || texts.length > PALETTE ? [] : texts;
  byId("legend").replaceChildren(...legend.map((text, place) => key("span", text, inks[place])));
  byId("color").value = column.key;
}

// Fades every other run's lines through a style rule, which is far faster than drawing them again.
function highlight(run) {
  const others = `.scatterlayer .trace:not([class*="tracerun${run?.index}-"])`;
  const fades = runs.length > 1 && selected().includes(run);
  byId("fading").textContent = fades ? `${others} { opacity: 0.08 !important; }` : "";
  for (const other of runs) other.row?.classList.toggle("lit", other === run);
}

// Brings a run's row into view within the table, and leaves the page where it is.
function reveal({ row }) {
  const box = row?.closest(".scroll");
  if (!box) return;
  const top = row.offsetTop - box.querySelector("thead").offsetHeight;
  box.scrollTop = Math.min(top, Math.max(box.scrollTop, row.offsetTop + row.offsetHeight - box.clientHeight));
}

function checkbox(label, affected) {
  const box = Object.assign(element("input", ""), { type: "checkbox", ariaLabel: label });
  box.onchange = () => {
    const hides = (run) => (affected().includes(run) ? !box.checked : isHidden(run));
    choose({ hide: runs.filter(hides).map((run) => run.label) });
  };
  return box;
}

function headCell(column) {
  const button = Object.assign(element("button", "", column.head), { title: column.key });
  button.onclick = () =>
    choose({ sort: column.key, reverse: sortColumn() === column && !chosen.has("reverse") && "1" });
  column.cell = element("th", column.kind, button);
  if (column.filters && levels(column).length > 1) {
    const options = [["", "all"], ...levels(column).filter(Boolean).map((text) => [text, text])];
    const select = Object.assign(element("select", ""), { ariaLabel: `Filter by ${column.head}` });
    column.cell.append(choice(select, options, "", (text) => choose({ [`where.${column.key}`]: text })));
  }
  return column.cell;
}

function addTable() {
  const [, ...others] = table.columns;
  for (const run of runs) {
    const name = key("span", run.label, `var(--color-${run.index})`);
    const first = element("th", "", element("label", "", checkbox(run.label, () => [run]), name));
    const cells = others.map(({ kind, texts, way, orders, numbers }) => {
      const best = way && numbers[run.index] !== null && numbers[run.index] === numbers[orders[0][0]];
      const text = texts[run.index];
      return Object.assign(element("td", best ? `${kind} best` : kind, text), { title: text });
    });
    run.row = element("tr", "", first, ...cells);
    for (const event of ["pointerenter", "focusin"]) run.row.addEventListener(event, () => highlight(run));
    run.row.addEventListener("focusout", () => highlight());
    // A finger leaves as soon as it is lifted, so its run stays lit until the next tap.
    run.row.onpointerleave = (event) => event.pointerType === "touch" || highlight();
  }
  const heads = table.columns.map(headCell);
  heads[0].prepend(checkbox("All runs", () => runs.filter(passes)));
  const made = element("table", "", element("thead", "", element("tr", "", ...heads)), element("tbody", ""));
  byId("runs").append(element("div", "card", element("div", "scroll", made)));
  const colors = table.columns.filter((column, index) => !index || column.filters);
  choice(byId("color"), colors.map((c) => [c.key, c.head]), "", (name) => choose({ color: name }));
}

function updateTable() {
  const body = document.querySelector("#runs tbody");
  const rows = inOrder().map((run) => run.row);
  // Moving a row would take the keyboard's focus from it.
  if (rows.some((row, place) => body.children[place] !== row)) body.append(...rows);
  for (const run of runs) {
    run.row.hidden = !passes(run);
    run.row.querySelector("input").checked = !isHidden(run);
  }
  for (const column of table.columns) {
    const falls = column.falls !== chosen.has("reverse");
    column.cell.ariaSort = column !== sortColumn() ? null : falls ? "descending" : "ascending";
    const select = column.cell.querySelector("select");
    if (select) select.value = filterOf(column) ?? "";
  }
  const [count, every] = [selected().length, document.querySelector("#runs thead input")];
  every.checked = count === runs.filter(passes).length;
  every.indeterminate = count > 0 && !every.checked;
  byId("count").textContent = `${count} of ${runs.length} shown`;
}
