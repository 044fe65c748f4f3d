// Labelling a judge's verdicts, which a run's page offers only in `serve`.

// Whether a text should pass, by the key of the question that the judge was asked. Two attempts
// with the same text share a label, so agreeing with one verdict disagrees with its opposite.
let labels = served?.dataset.labels && JSON.parse(served.dataset.labels);
const labelsAddress = `${location.pathname}/labels`;
const otherTabs = labels && new BroadcastChannel("agentic-test-labels");
// Requests go one at a time, so that an old answer never replaces a newer one.
let labelRequests = Promise.resolve();
const beingSaved = new WeakSet();

function showLabel(verdict) {
  const shouldPass = labels[verdict.dataset.question] ?? null;
  if (verdict.dataset.shown === String(shouldPass)) return;
  verdict.dataset.shown = shouldPass;
  const agrees = shouldPass === null ? null : shouldPass === (verdict.dataset.accepted === "1");
  for (const button of verdict.querySelectorAll(".label button")) {
    button.setAttribute("aria-pressed", agrees === (button.value === "agree"));
  }
  const label = `Your label: this text should ${shouldPass ? "pass" : "fail"}.`;
  verdict.querySelector(".given").textContent = shouldPass === null ? "" : label;
  verdict.querySelector("[role=status]").textContent = ""; // It was about another label.
}

function showLabels(all) {
  labels = all;
  document.querySelectorAll("[data-question][data-shown]").forEach(showLabel);
}

const LABELS_OFFLINE = "The server does not answer, so labels cannot be saved.";

// The response and its JSON, or nothing after saying that the server does not answer.
async function askAboutLabels(options) {
  const timer = setTimeout(say, PATIENCE, LABELS_OFFLINE);
  const signal = AbortSignal.timeout(6 * PATIENCE);
  const response = await fetch(labelsAddress, { ...options, signal }).catch(() => null);
  const answer = await response?.json().catch(() => null);
  clearTimeout(timer);
  if (!response) say(LABELS_OFFLINE);
  else say(response.status === 401 ? REFUSALS[401] : "");
  return { response, answer };
}

function refreshLabels() {
  labelRequests = labelRequests.then(async () => {
    const { response, answer } = await askAboutLabels();
    if (response?.ok && answer) showLabels(answer);
  });
}

async function saveLabel(verdict, agree) {
  const status = verdict.querySelector("[role=status]");
  const { check, place = 0, sentence } = verdict.dataset;
  const body = JSON.stringify({
    thread: verdict.closest(".attempt").id.slice("thread-".length),
    check: Number(check),
    place: Number(place),
    sentence: sentence ? Number(sentence) : null,
    agree,
  });
  const headers = { "content-type": "application/json" };
  const { response, answer } = await askAboutLabels({ method: "POST", headers, body });
  const isSaved = response?.ok && answer;
  status.className = isSaved ? "facts" : "problem";
  if (!isSaved) {
    const cause = answer?.error ?? "The server does not answer.";
    status.textContent = `Not saved. ${response?.status === 401 ? "Reload the page to sign in." : cause}`;
    return;
  }
  showLabels({ ...labels, ...answer });
  otherTabs.postMessage(answer);
  status.textContent = `${agree === null ? "Removed from" : "Saved in"} ${served.dataset.labelsFile}`;
}

function onLabelClick(verdict, { currentTarget: button, detail: clicks }) {
  // The second click of a double click would withdraw what the first has set.
  if (clicks > 1 || beingSaved.has(button)) return;
  const agree = button.getAttribute("aria-pressed") === "true" ? null : button.value === "agree";
  beingSaved.add(button);
  labelRequests = labelRequests.then(() => saveLabel(verdict, agree)).then(() => beingSaved.delete(button));
}

function showJudgedText(verdict) {
  const own = verdict.querySelector(".judged");
  if (own) {
    own.open = true;
    return;
  }
  const reply = verdict.closest(".checks").previousElementSibling.querySelector("p");
  verdict.insertAdjacentHTML("beforeend", '<div class="said"><b>The text that was judged</b><p></p></div>');
  verdict.lastElementChild.querySelector("p").textContent = reply.textContent;
}

function addLabelControls(within) {
  if (!labels) return;
  for (const verdict of within.querySelectorAll(".attempt [data-question]:not([data-shown])")) {
    const isClaim = "sentence" in verdict.dataset;
    const said = verdict.dataset.accepted === "1" ? "accepted" : "rejected";
    if (!isClaim) showJudgedText(verdict);
    verdict.insertAdjacentHTML(
      "beforeend",
      `<div class="label" role="group" aria-label="Label this ${isClaim ? "claim" : "verdict"}">
        <span class="facts">The judge ${said} it.</span>
        <span><button type="button" value="agree">Agree</button>
        <button type="button" value="disagree">Disagree</button></span>
        <span class="facts given"></span>
        <span role="status"></span>
      </div>`,
    );
    for (const button of verdict.querySelectorAll(".label button")) {
      button.addEventListener("click", (event) => onLabelClick(verdict, event));
      button.addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && event.preventDefault());
    }
    showLabel(verdict);
  }
}

if (labels) {
  addLabelControls(document);
  document.addEventListener("built", (event) => addLabelControls(event.target));
  otherTabs.onmessage = ({ data }) => showLabels({ ...labels, ...data });
  // Another browser or an editor may have changed the file.
  addEventListener("focus", refreshLabels);
  addEventListener("pageshow", (event) => event.persisted && refreshLabels());
}
