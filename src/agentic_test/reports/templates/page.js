const cases = [...document.querySelectorAll(".case")];
const filter = document.getElementById("filter");
const failedOnly = document.getElementById("failed");

function applyFilter() {
  const wanted = filter.value.trim().toLowerCase();
  for (const one of cases) {
    const fits = !wanted || one.textContent.toLowerCase().includes(wanted);
    one.hidden = !fits || (failedOnly.checked && one.dataset.passed === "1");
  }
  const showing = cases.filter((one) => !one.hidden).length;
  document.getElementById("count").textContent = `${showing} of ${cases.length} cases`;
}

function openLinked() {
  const target = document.getElementById(location.hash.slice(1));
  if (!target) return;
  for (let at = target; at; at = at.parentElement.closest("details")) at.open = true;
  target.scrollIntoView();
  target.querySelector("summary")?.focus();
}

if (filter) {
  filter.addEventListener("input", applyFilter);
  failedOnly.addEventListener("change", applyFilter);
  addEventListener("hashchange", openLinked);
  applyFilter();
  openLinked();
}
