// What a page does only in `serve`: sign in, follow what is going on, and link to histories.

const served = byId("served");
const HEADED_FOR = "agentic-test-headed-for";

// Signing in

function waitForSignIn(form) {
  const address = new URL(location.href);
  address.searchParams.delete("token");
  history.replaceState(null, "", address);
  // The printed link may be opened in this tab, or in another.
  sessionStorage.setItem(HEADED_FOR, address);
  new BroadcastChannel(HEADED_FOR).onmessage = () => location.reload();
  form.addEventListener("submit", () => {
    const field = form.elements.token;
    field.value = field.value.trim().split("?token=").pop();
    form.setAttribute("action", location.href); // It keeps the fragment.
    sessionStorage.removeItem(HEADED_FOR);
  });
}

function goOnAfterSignIn() {
  const headedFor = sessionStorage.getItem(HEADED_FOR);
  sessionStorage.removeItem(HEADED_FOR);
  new BroadcastChannel(HEADED_FOR).postMessage("signed in");
  if (headedFor && headedFor !== location.href && location.pathname === "/") {
    location.replace(headedFor);
  }
}

// Live updates

function placeOf(element) {
  const anchor = element.closest("[id]");
  const index = [...anchor.querySelectorAll(element.tagName)].indexOf(element);
  return { id: anchor.id, tagName: element.tagName, index };
}

function elementAt({ id, tagName, index }) {
  return index < 0 ? byId(id) : byId(id)?.querySelectorAll(tagName)[index];
}

const selectsIn = (part) => (part.matches("select") ? [part] : [...part.querySelectorAll("select")]);
const defaultOf = (select) => (select.querySelector("[selected]") ?? select.options[0])?.value;

function replaceKeepingState(old, fresh) {
  const all = old.matches("details") ? [old] : [];
  const states = [...all, ...old.querySelectorAll("details")].map((d) => [placeOf(d), d.open]);
  const scrolled = [...old.querySelectorAll(".scroll")].map((d) => [placeOf(d), d.scrollLeft, d.scrollTop]);
  const focused = old.contains(document.activeElement) && placeOf(document.activeElement);
  const sideways = old.scrollLeft;
  const choices = selectsIn(old).filter((one) => one.value !== defaultOf(one)).map((one) => [one.name, one.value]);
  old.replaceWith(fresh);
  for (const [name, value] of choices) {
    const select = selectsIn(fresh).find((one) => one.name === name);
    if ([...(select?.options ?? [])].some((option) => option.value === value)) select.value = value;
  }
  fresh.scrollLeft = sideways;
  if (old.open) build(fresh);
  for (const [place, open] of states) elementAt(place)?.toggleAttribute("open", open);
  for (const [place, left, top] of scrolled) elementAt(place)?.scrollTo(left, top);
  fresh.dispatchEvent(new Event("built", { bubbles: true }));
  if (focused) elementAt(focused)?.focus({ preventScroll: true });
}

const lastContent = new Map();

function update(html) {
  const page = document.createElement("div");
  page.innerHTML = html; // It runs no script.
  const order = [...page.querySelectorAll(".case, #advisory")].map((one) => one.id);
  // Cases come last, because opening one may need the new system prompts.
  for (const fresh of [...page.querySelectorAll("[data-part]"), ...page.querySelectorAll(".case")]) {
    const old = byId(fresh.id);
    const content = fresh.dataset.version ?? fresh.innerHTML;
    if (old && content !== (old.dataset.version ?? lastContent.get(fresh.id))) {
      if (!fresh.dataset.version) lastContent.set(fresh.id, content);
      replaceKeepingState(old, fresh);
    }
  }
  document.title = page.querySelector("title").textContent;
  applyFilter();
  const isLive = page.querySelector("main").hasAttribute("data-live");
  if (!isLive) sortCases(order); // Until then, no case moves under the reader.
  return isLive;
}

const PATIENCE = 10_000;
const NO_ANSWER = "The server does not answer, so this page may be out of date. It keeps trying.";
const REFUSALS = {
  401: "The server has a new token, so this page may be out of date. Open the link that it printed, in any tab.",
  404: "The server no longer has this page, so it may be out of date.",
};

// A screen reader speaks a change in an alert that is already on the page.
function addOfflineNote() {
  const note = Object.assign(document.createElement("p"), { id: "offline", role: "alert" });
  document.querySelector("main").append(note);
  return (text) => {
    if (note.textContent !== text) note.textContent = text;
  };
}

const needsServer = served && (served.dataset.labels || document.querySelector("main[data-live]"));
const say = needsServer && addOfflineNote();

// The page as it is now, or null after saying why there is none.
async function fetchPage() {
  const timer = setTimeout(say, PATIENCE, NO_ANSWER);
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(6 * PATIENCE) });
    const html = response.ok ? await response.text() : null;
    say(response.ok ? "" : (REFUSALS[response.status] ?? NO_ANSWER));
    return html;
  } catch {
    say(NO_ANSWER);
    return null;
  } finally {
    clearTimeout(timer);
  }
}

async function follow() {
  for (let pause = 1000, isLive = true; isLive; ) {
    await new Promise((resolve) => setTimeout(resolve, pause));
    if (document.hidden && !controls.q) continue; // The title of a run's tab tells how it ended.
    const began = performance.now();
    const html = await fetchPage();
    if (html === null) {
      pause = 2000;
    } else {
      isLive = update(html);
      pause = 1000 + 2 * (performance.now() - began); // A large page must not slow its run down.
    }
  }
  document.querySelector("main").removeAttribute("data-live");
}

// A saved page also opens as a file, so only here does a case link to its history.
function addHistoryLink(one) {
  if (!one.matches(".case") || one.querySelector(":scope > .history")) return;
  const href = `${location.pathname}/cases/${one.id.slice("case-".length)}/history`;
  const line = Object.assign(document.createElement("p"), { className: "history" });
  line.append(Object.assign(document.createElement("a"), { href, textContent: "History of this case" }));
  one.querySelector(":scope > summary").after(line);
}

if (byId("sign-in")) waitForSignIn(byId("sign-in"));
if (served) {
  goOnAfterSignIn();
  document.querySelectorAll(".case[open]").forEach(addHistoryLink);
  document.addEventListener("built", (event) => addHistoryLink(event.target));
  if (document.querySelector("main[data-live]")) follow();
}
