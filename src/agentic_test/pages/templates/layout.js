// What fits every page to a narrow window and to the keyboard. It also covers parts that come later.

// The links of each of these are one tab stop, and the arrow keys move among them.
const GROUPS = "svg, table.grid, [data-arrows]";
// About this many letters fit into a picker on a phone.
const WIDEST_CHOICE = 30;
const linksOf = (group) => [...group.querySelectorAll("a[href]")];

// Tables

function nameCells(table) {
  const [header, ...rows] = table.rows;
  header.classList.add("header");
  const names = [...header.cells].map((cell) => cell.textContent.trim());
  for (const cell of rows.flatMap((row) => [...row.cells].slice(1))) {
    cell.dataset.column = names[cell.cellIndex] ?? "";
  }
}

// A table that is too wide first wraps the text in its cells. If that is not enough, it becomes a
// list of its rows, in which each cell names its column.
function fitTables() {
  const tables = [...document.querySelectorAll(".scroll > table")];
  if (!tables.length) return; // Measuring lays out the whole page.
  const tops = tables.map((table) => table.parentElement.scrollTop);
  const top = scrollY;
  const tooWide = () => tables.filter((one) => one.offsetWidth > one.parentElement.clientWidth + 1);
  for (const table of tables) table.classList.remove("wrapped", "stacked");
  for (const table of tooWide()) table.classList.add("wrapped");
  for (const table of tooWide()) {
    nameCells(table);
    table.classList.add("stacked");
  }
  // Measuring made the page shorter for a moment, which may have moved it.
  if (scrollY !== top) scrollTo(scrollX, top);
  for (const [n, { parentElement: box }] of tables.entries()) {
    box.scrollTop = tops[n];
    // A box needs a tab stop of its own only if nothing else lets the keyboard scroll it.
    if (box.scrollHeight > box.clientHeight + 1 && !linksOf(box).length) box.tabIndex = 0;
    else box.removeAttribute("tabindex");
  }
}

// A picker cannot wrap its text, so on a phone the style repeats the choice below it.
function repeatChoices() {
  for (const picker of document.querySelectorAll("label > select")) {
    const text = picker.selectedOptions[0]?.text ?? "";
    picker.parentElement.dataset.chosen = text.length > WIDEST_CHOICE ? text : "";
  }
}

// Arrow keys

function setTabStop(group, stop) {
  for (const link of linksOf(group)) link.setAttribute("tabindex", link === stop ? 0 : -1);
}

// The nearest link in the same column of a table, or else in the nearest row that has one.
function linkInNextRow(link, candidates) {
  const column = link.closest("td, th").cellIndex;
  const others = candidates.filter((one) => one.closest("tr") !== link.closest("tr"));
  return others.find((one) => one.closest("td, th").cellIndex === column) ?? others[0];
}

function linkFor(key, link, group) {
  const links = linksOf(group).filter((one) => !one.closest("[hidden]"));
  const at = links.indexOf(link);
  const [before, after] = [links.slice(0, at).reverse(), links.slice(at + 1)];
  const hasRows = group.contains(link.closest("tr"));
  const vertical = (candidates) => (hasRows ? linkInNextRow(link, candidates) : candidates[0]);
  switch (key) {
    case "ArrowLeft": return before[0] ?? link;
    case "ArrowRight": return after[0] ?? link;
    case "ArrowUp": return vertical(before) ?? link;
    case "ArrowDown": return vertical(after) ?? link;
    case "Home": return links[0];
    case "End": return links.at(-1);
    default: return null;
  }
}

const groupOf = (element) => element.matches("a[href]") && element.closest(GROUPS);

document.addEventListener("keydown", (event) => {
  const group = groupOf(event.target);
  if (!group || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
  const next = linkFor(event.key, event.target, group);
  if (!next) return;
  event.preventDefault();
  next.focus();
});

document.addEventListener("focusin", ({ target }) => {
  const group = groupOf(target);
  if (!group) return;
  setTabStop(group, target);
  // The keyboard cannot hover, so the style writes the point's label under the plot.
  target.closest("figure")?.setAttribute("data-point", target.getAttribute("aria-label") ?? target.textContent);
});

function addSkipButton() {
  const search = document.querySelector("main [type=search]");
  if (!search) return;
  const skip = Object.assign(document.createElement("button"), { className: "skip", type: "button" });
  skip.textContent = "Skip to the search box";
  skip.addEventListener("click", () => document.querySelector("main [type=search]").focus());
  document.body.prepend(skip);
}

function arrange() {
  for (const group of document.querySelectorAll(GROUPS)) {
    const first = group.querySelector("a[href]");
    if (!first) continue;
    setTabStop(group, group.querySelector('a[tabindex="0"]') ?? first);
    group.setAttribute("aria-description", "The arrow keys move among its links.");
  }
  fitTables();
  repeatChoices();
}

let nextArrangement = 0;

function arrangeSoon() {
  cancelAnimationFrame(nextArrangement);
  nextArrangement = requestAnimationFrame(arrange);
}

addSkipButton();
arrange();
addEventListener("resize", fitTables);
addEventListener("change", repeatChoices);
addEventListener("pageshow", repeatChoices); // Back restores the choices.
document.addEventListener("toggle", ({ target }) => target.querySelector("table") && arrangeSoon(), true);
new MutationObserver((changes) => {
  const added = changes.flatMap((change) => [...change.addedNodes]);
  if (added.some((node) => node.nodeType === Node.ELEMENT_NODE)) arrangeSoon();
}).observe(document.body, { childList: true, subtree: true });
