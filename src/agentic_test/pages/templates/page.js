// What every page does: filter its cases, keep its state in the address, and open what a link names.
// The address ends in #TARGET&q=TEXT&failed=1&tag=TAG, and each part is optional.

const PAGE_SIZE = 100;
const byId = (id) => document.getElementById(id);
const controls = { q: byId("filter"), failed: byId("failed"), tag: byId("tag") };
const searchTexts = new WeakMap();
let limit = PAGE_SIZE;
let linkedCase = null;
let isTyping = false;

function build(details) {
  const waiting = details.querySelector(":scope > noscript");
  if (waiting) waiting.outerHTML = waiting.textContent;
  for (const place of details.querySelectorAll("[data-prompt]:empty")) {
    place.textContent = byId(`prompt-${place.dataset.prompt}`).textContent;
  }
  details.dispatchEvent(new Event("built", { bubbles: true }));
}

function currentFilter() {
  return {
    q: controls.q?.value ?? "",
    failed: controls.failed?.checked ? "1" : "",
    tag: controls.tag?.value ?? "",
  };
}

function searchText(one) {
  if (!searchTexts.has(one)) searchTexts.set(one, one.dataset.text.toLowerCase());
  return searchTexts.get(one);
}

function applyFilter() {
  if (!controls.q) return;
  const { q, failed, tag } = currentFilter();
  const wanted = q.trim().toLowerCase();
  const cases = document.querySelectorAll(".case");
  let fitting = 0;
  for (const one of cases) {
    const fits =
      (!failed || one.dataset.failed === "1") &&
      (!tag || JSON.parse(one.dataset.tags ?? "[]").includes(tag)) &&
      (!wanted || searchText(one).includes(wanted));
    fitting += fits;
    const hidden = !(fits && fitting <= limit) && one.id !== linkedCase;
    if (one.hidden !== hidden) one.hidden = hidden;
  }
  if (byId("advisory")) byId("advisory").hidden = !document.querySelector("#advisory ~ .case:not([hidden])");
  const count = byId("count");
  const text = `${fitting} of ${cases.length} ${count.dataset.noun}`;
  if (count.textContent !== text) count.textContent = text; // A screen reader speaks each change.
  byId("more").hidden = fitting <= limit;
  byId("more").textContent = `Show more (${fitting - limit} left)`;
}

function writeAddress(target, { replace = false } = {}) {
  const filter = Object.entries(currentFilter()).filter(([, value]) => value);
  const parts = [encodeURIComponent(target), String(new URLSearchParams(filter))];
  const fragment = parts.filter(Boolean).join("&");
  if (fragment === location.hash.slice(1)) return;
  const address = location.href.split("#")[0] + (fragment ? `#${fragment}` : "");
  history[replace ? "replaceState" : "pushState"](null, "", address);
}

function findTarget(id) {
  if (id.startsWith("thread-") && !byId(id)) {
    const thread = CSS.escape(id.slice("thread-".length));
    const owner = document.querySelector(`[data-threads~="${thread}"]`);
    if (owner) build(owner);
  }
  return byId(id);
}

function readAddress() {
  const state = new URLSearchParams(location.hash.slice(1));
  if (controls.q) {
    controls.q.value = state.get("q") ?? "";
    controls.failed.checked = state.has("failed");
    if (controls.tag) controls.tag.value = state.get("tag") ?? "";
  }
  const id = [...state.keys()].find((key) => !Object.hasOwn(controls, key));
  const target = id && findTarget(id);
  isTyping = false;
  linkedCase = target?.closest(".case")?.id;
  applyFilter();
  document.querySelector(".linked")?.classList.remove("linked");
  byId("lost")?.remove();
  if (id?.startsWith("thread-") && !target && controls.q) showLostLink();
  if (!target) return;
  for (let at = target.closest("details"); at; at = at.parentElement.closest("details")) {
    build(at);
    at.open = true;
  }
  target.classList.add("linked");
  target.querySelector("summary")?.focus({ preventScroll: true });
  target.scrollIntoView();
}

function showLostLink() {
  const note = Object.assign(document.createElement("p"), { id: "lost", className: "problem" });
  note.textContent = "The link names an attempt that is not on this page. It may be of another run.";
  document.querySelector("h1").after(note);
}

function onFilterChange(event) {
  limit = PAGE_SIZE;
  linkedCase = null;
  applyFilter();
  // A typed word is one step for the Back button, and not one for each letter.
  const isKey = event.target === controls.q;
  writeAddress("", { replace: isKey && isTyping });
  isTyping = isKey;
}

function onSummaryClick(details) {
  isTyping = false;
  if (details.open) {
    // It is about to close, so the address should no longer open it.
    const target = byId(location.hash.slice(1).split("&")[0]);
    if (details.contains(target)) writeAddress("", { replace: true });
    return;
  }
  build(details);
  writeAddress((details.querySelector(".attempt[open]") ?? details).id);
}

async function copy(button) {
  const name = (button.dataset.name ??= button.textContent);
  let text = button.previousElementSibling?.textContent;
  if (!button.dataset.copies) {
    const id = button.closest("details[id]").id;
    writeAddress(id);
    text = `${location.href.split("#")[0]}#${encodeURIComponent(id)}`;
  }
  try {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
  } catch {
    button.textContent = button.dataset.copies ? "Select it to copy" : "Copy it from the address bar";
  }
  setTimeout(() => (button.textContent = name), 2500);
}

document.addEventListener("click", (event) => {
  const details = event.target.closest("summary")?.parentElement;
  const link = event.target.closest('a[href^="#"]');
  if (details?.id) onSummaryClick(details);
  else if (event.target.matches(".copy")) copy(event.target);
  else if (link?.hash === location.hash) readAddress(); // The browser would report no change.
  else if (event.target.id === "more") {
    limit += PAGE_SIZE;
    applyFilter();
  }
});
document.addEventListener("toggle", ({ target }) => target.open && build(target), true);
for (const control of Object.values(controls)) control?.addEventListener("input", onFilterChange);
controls.q?.addEventListener("change", () => (isTyping = false)); // Enter, or leaving the box.
addEventListener("hashchange", readAddress);
addEventListener("pageshow", (event) => event.persisted && readAddress());
readAddress();
