// Sorts and filters the table of runs, and ties its rows to their curves. The page is whole without it.
const body = document.querySelector("#runs tbody");
const rows = [...body.rows];
const colours = body.dataset.colours.split(" ");
const curve = (row) => document.getElementById(`curve-${row.dataset.run}`);
const search = document.getElementById("search");
const boxes = [...document.querySelectorAll("#filters [type=checkbox]")];
const words = new Intl.Collator(undefined, { numeric: true });

function paint() {
  const shown = [...body.rows].filter((row) => !row.hidden && curve(row));
  for (const row of rows) {
    const colour = colours[shown.indexOf(row)] ?? "";
    row.style.setProperty("--own", colour);
    curve(row)?.style.setProperty("--own", colour);
    curve(row)?.classList.toggle("coloured", colour !== "");
    curve(row)?.classList.toggle("hidden", row.hidden);
  }
  for (const row of shown.slice(0, colours.length).reverse()) curve(row).parentNode.append(curve(row));
}

function sort(heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const isValue = heading.classList.contains("value");
  const keyed = rows.map((row) => {
    const cell = row.cells[heading.cellIndex];
    const text = cell.dataset.sort ?? cell.textContent.trim();
    const number = text === "" ? NaN : Number(isValue ? text.replace(/[()]/g, "") : text);
    // In either direction, a value that is not final stays below all that are.
    const tier = isValue ? (Number.isFinite(number) ? Number(row.dataset.tier) : 9) : Number(text === "");
    return { row, text, number, tier };
  });
  const byNumber = (a, b) => isNaN(a.number) - isNaN(b.number) || a.number - b.number;
  keyed.sort((a, b) => a.tier - b.tier || sign * (byNumber(a, b) || words.compare(a.text, b.text)));
  body.append(...keyed.map((each) => each.row));
  paint();
}

function filter() {
  const wanted = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const headings = [...document.querySelectorAll("#runs thead th")].map((cell) => cell.textContent.trim());
  for (const row of rows) {
    const cells = [...row.cells].map((cell, place) => `${headings[place]}=${cell.textContent.trim()}`.toLowerCase());
    const has = (word) => (word.includes("=") ? cells.includes(word) : row.textContent.toLowerCase().includes(word));
    row.hidden = !boxes.some((box) => box.checked && row.classList.contains(box.value)) || !wanted.every(has);
  }
  paint();
}

for (const heading of document.querySelectorAll("#runs thead th")) heading.onclick = () => sort(heading);
for (const row of rows) {
  row.onmouseenter = row.onmouseleave = (event) =>
    curve(row)?.classList.toggle("pointed", event.type === "mouseenter");
}
document.getElementById("filters").oninput = filter;
document.getElementById("filters").hidden = false;
