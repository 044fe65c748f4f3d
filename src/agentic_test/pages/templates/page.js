// What every page does: filter its cases, keep its state in the address, and open what a link names.
// The address ends in #TARGET&q=TEXT&failed=1&tag=TAG, and each part is optional.

const PAGE_SIZE = 100;
const byId = (id) => document.getElementById(id);
const controls = { q: byId("filter"), failed: byId("failed"), tag: byId("tag") };
const LOST_LINK = "The link names something that is not on this page. It may be of another run.";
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
    const isReached = fitting <= limit || (one.open && !one.hidden);
    const hidden = !(fits && isReached) && one.id !== linkedCase;
    if (one.hidden !== hidden) one.hidden = hidden;
  }
  if (byId("advisory")) byId("advisory").hidden = !document.querySelector("#advisory ~ .case:not([hidden])");
  const count = byId("count");
  const text = `${fitting} of ${cases.length} ${count.dataset.noun}`;
  if (count.textContent !== text) count.textContent = text; // A screen reader speaks each change.
  byId("more").hidden = fitting <= limit;
  byId("more").textContent = `Show more (${fitting - limit} left)`;
}

function showMore() {
  const waiting = [...document.querySelectorAll(".case[hidden]")];
  limit += PAGE_SIZE;
  applyFilter();
  const first = waiting.find((one) => !one.hidden);
  if (first) moveFocus(first);
  first?.scrollIntoView({ block: "nearest" });
}

function moveFocus(place) {
  const control = place.querySelector(":scope > summary") ?? place;
  if (control.tabIndex < 0) control.tabIndex = -1;
  control.focus({ preventScroll: true });
}

// Puts the cases in the order of these ids. The open case that the reader is in stays where it is.
function sortCases(ids) {
  const sorted = ids.map(byId).filter(Boolean);
  const present = [...document.querySelectorAll(".case, #advisory")];
  if (sorted.every((one, n) => one === present[n])) return;
  const focused = document.activeElement;
  const box = (one) => one.getBoundingClientRect();
  const isInView = (one) => one.open && box(one).bottom > 0 && box(one).top < innerHeight;
  // A reader who sees the start of the list is to see the worst cases there.
  const isInList = box(present.find((one) => !one.hidden) ?? document.body).top < 0;
  const read = isInList && [focused.closest(".case"), ...present].find((one) => one && isInView(one));
  const top = read && box(read).top;
  const end = document.createComment("");
  present.at(-1).after(end);
  for (const one of sorted) end.before(one);
  end.remove();
  applyFilter();
  focused.focus({ preventScroll: true });
  if (read) scrollBy(0, box(read).top - top);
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
  const tag = state.get("tag") ?? "";
  const hasTag = [...(controls.tag?.options ?? [])].some((option) => option.value === tag);
  if (controls.q) {
    controls.q.value = state.get("q") ?? "";
    controls.failed.checked = state.has("failed");
    if (controls.tag) controls.tag.value = hasTag ? tag : "";
  }
  const id = [...state.keys()].find((key) => !Object.hasOwn(controls, key));
  const target = id && findTarget(id);
  isTyping = false;
  linkedCase = target?.closest(".case")?.id;
  applyFilter();
  document.querySelector(".linked")?.classList.remove("linked");
  clearNotes();
  if (target) show(target);
  if (!controls.q) return;
  if (id?.startsWith("thread-") && !target) showNote(LOST_LINK);
  if (tag && !hasTag) showNote(`Nothing on this page has the tag "${tag}", so the list is not filtered by tag.`);
}

function show(target) {
  for (let at = target.closest("details"); at; at = at.parentElement.closest("details")) {
    build(at);
    at.open = true;
  }
  target.classList.add("linked");
  moveFocus(target);
  // The name of the case stays at the top of the window, and must not cover the attempt.
  const owner = target.parentElement.closest(".case");
  owner?.style.setProperty("--name-height", `${owner.querySelector("summary").offsetHeight}px`);
  target.scrollIntoView();
}

// Says what is wrong with the address, above the list that it was meant for.
function showNote(text) {
  const note = Object.assign(document.createElement("p"), { className: "problem lost", role: "alert" });
  note.textContent = text;
  (controls.q?.closest(".filter") ?? document.querySelector("h1")).after(note);
  if (!document.querySelector("details.linked")) note.scrollIntoView({ block: "center" });
}

function clearNotes() {
  for (const note of document.querySelectorAll(".lost")) note.remove();
}

// Opens what a copied link names, wherever its own file was. Returns whether the text is such a link.
function followPasted(text) {
  const id = /#([a-z]+-[\w-]+)/.exec(text)?.[1];
  if (!id) return false;
  const isHere = findTarget(id)?.matches("details");
  if (!isHere && !text.includes(`.html#${id}`) && !id.startsWith("thread-")) return false;
  history.pushState(null, "", `#${id}`);
  readAddress();
  if (!isHere && !document.querySelector(".lost")) showNote(LOST_LINK);
  return true;
}

function followLink(fragment) {
  if (fragment !== location.hash) history.pushState(null, "", fragment);
  readAddress();
  // A link that only sets the filter leads to the list.
  if (controls.q && !document.querySelector(".linked")) show(controls.q.closest(".filter"));
}

function onPaste(event) {
  if (event.target !== controls.q && event.target.closest?.("input, textarea")) return;
  if (followPasted(event.clipboardData.getData("text"))) event.preventDefault();
}

function onFilterChange(event) {
  // A phone's keyboard may enter a copied text without a paste event.
  if (event.data?.length > 1 && !event.isComposing && followPasted(event.data)) return;
  clearNotes();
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
  let done = "Copied";
  if (!button.dataset.copies) {
    const id = button.closest("details[id]").id;
    writeAddress(id);
    let page = location.href.split("#")[0];
    if (location.protocol === "file:") {
      // Another reader has the file in another folder.
      page = location.pathname.split("/").pop();
      done = "Copied. Anyone with this file can paste it into the page";
    }
    text = `${page}#${encodeURIComponent(id)}`;
  }
  try {
    await navigator.clipboard.writeText(text);
    button.textContent = done;
  } catch {
    button.textContent = button.dataset.copies ? "Select it to copy" : "Copy it from the address bar";
  }
  setTimeout(() => (button.textContent = name), 5000);
}

document.addEventListener("click", (event) => {
  const details = event.target.closest("summary")?.parentElement;
  const link = event.target.closest('a[href^="#"]');
  if (details?.id) onSummaryClick(details);
  else if (event.target.matches(".copy")) copy(event.target);
  else if (event.target.id === "more") showMore();
  else if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    followLink(link.getAttribute("href"));
  }
});
document.addEventListener("paste", onPaste);
document.addEventListener("toggle", ({ target }) => target.open && build(target), true);
for (const control of Object.values(controls)) control?.addEventListener("input", onFilterChange);
controls.q?.addEventListener("change", () => (isTyping = false)); // Enter, or leaving the box.
addEventListener("hashchange", readAddress);
addEventListener("pageshow", (event) => event.persisted && readAddress());
readAddress();
