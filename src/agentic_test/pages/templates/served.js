// What a page does only in `serve`: sign in, and follow what is going on.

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

function replaceKeepingState(old, fresh) {
  const all = old.matches("details") ? [old] : [];
  const states = [...all, ...old.querySelectorAll("details")].map((d) => [placeOf(d), d.open]);
  const scrolled = [...old.querySelectorAll(".scroll")].map((d) => [placeOf(d), d.scrollLeft, d.scrollTop]);
  const focused = old.contains(document.activeElement) && placeOf(document.activeElement);
  const sideways = old.scrollLeft;
  old.replaceWith(fresh);
  fresh.scrollLeft = sideways;
  if (old.open) build(fresh);
  for (const [place, open] of states) elementAt(place)?.toggleAttribute("open", open);
  for (const [place, left, top] of scrolled) elementAt(place)?.scrollTo(left, top);
  addLabelControls(fresh);
  if (focused) elementAt(focused)?.focus({ preventScroll: true });
}

const lastContent = new Map();

function update(html) {
  const page = document.createElement("div");
  page.innerHTML = html; // It runs no script.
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
  return page.querySelector("main").hasAttribute("data-live");
}

async function follow() {
  for (let pause = 1000, isLive = true; isLive; ) {
    await new Promise((resolve) => setTimeout(resolve, pause));
    const began = performance.now();
    const response = await fetch(location.href).catch(() => null);
    if (!response?.ok) {
      const note = Object.assign(document.createElement("p"), { className: "problem", role: "alert" });
      note.textContent = "Updates have stopped, because the server does not answer. Reload the page.";
      document.querySelector("h1").after(note);
      return;
    }
    isLive = update(await response.text());
    pause = 1000 + 2 * (performance.now() - began); // A large page must not slow its run down.
  }
  document.querySelector("main").removeAttribute("data-live");
}

if (byId("sign-in")) waitForSignIn(byId("sign-in"));
if (served) {
  goOnAfterSignIn();
  if (document.querySelector("main[data-live]")) follow();
}
