"use strict";

const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const one = (selector) => document.querySelector(selector);
const announce = (text) => { one("#status").textContent = text; };

function setUpTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const apply = (dark) => {
    document.documentElement.dataset.theme = dark ? "dark" : "light";
    one("#theme").textContent = dark ? "Light theme" : "Dark theme";
  };
  apply(system.matches);
  system.addEventListener("change", () => apply(system.matches));
  one("#theme").addEventListener("click", () => apply(document.documentElement.dataset.theme === "light"));
}

// Shows the rows of a section that match the filter: the first few, or all on request.
function setUpSection(section) {
  const first = Number(section.dataset.first);
  const more = Object.assign(document.createElement("button"), { type: "button", className: "more" });
  const texts = new Map(all("[data-row]", section).map((row) => [row, row.textContent.toLowerCase()]));
  let expanded = false;
  const refresh = () => {
    const words = one("#filter").value.toLowerCase().split(/\s+/).filter(Boolean);
    let matches = 0;
    for (const row of all("[data-row]", section)) {
      const isMatch = words.every((word) => texts.get(row).includes(word));
      matches += isMatch;
      row.hidden = !isMatch || (!expanded && matches > first);
    }
    section.querySelector(".count").textContent = words.length ? `${matches} of ${texts.size}` : texts.size;
    section.querySelector(".card")?.toggleAttribute("hidden", texts.size > 0 && matches === 0);
    more.hidden = matches <= first;
    more.textContent = expanded ? "Show fewer" : `Show all ${matches}`;
    return matches;
  };
  more.addEventListener("click", () => { expanded = !expanded; refresh(); });
  for (const heading of all("th", section)) {
    heading.addEventListener("click", () => { sortBy(heading); refresh(); });
  }
  section.append(more);
  refresh();
  return refresh;
}

function sortBy(heading) {
  const table = heading.closest("table");
  const cells = [...table.tBodies[0].rows].map((row) => row.cells[heading.cellIndex]);
  const numeric = "value" in cells[0].dataset;
  const before = heading.getAttribute("aria-sort");
  const descending = before ? before === "ascending" : numeric;
  const { compare } = new Intl.Collator("en", { numeric: true });
  const order = (a, b) => (numeric ? a.dataset.value - b.dataset.value : compare(a.textContent, b.textContent));
  cells.sort((a, b) => (descending ? order(b, a) : order(a, b)));
  cells.forEach((cell) => table.tBodies[0].append(cell.parentElement));
  all("th", table).forEach((other) => other.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
}

function setUpFilter() {
  const filter = one("#filter");
  const refreshers = all("section[data-first]").map(setUpSection);
  filter.addEventListener("input", () => {
    announce(`${refreshers.reduce((total, refresh) => total + refresh(), 0)} rows match`);
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "/" && event.target !== filter) {
      event.preventDefault();
      filter.focus();
    }
  });
}

async function copy(button) {
  const code = button.previousElementSibling;
  let copied = true;
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    // Artifact servers often use plain http, where browsers withhold the clipboard API.
    getSelection().selectAllChildren(code);
    copied = document.execCommand("copy");
  }
  button.textContent = copied ? "Copied" : "Selected";
  announce(button.textContent);
  setTimeout(() => { button.textContent = "Copy"; }, 2000);
}

function setUpChart(chart) {
  const bars = all(".bar", chart);
  let current = bars.length - 1;
  const point = (index) => {
    bars[current].classList.remove("current");
    current = Math.min(Math.max(index, 0), bars.length - 1);
    bars[current].classList.add("current");
    one("#readout").textContent = bars[current].getAttribute("aria-label");
  };
  bars.forEach((bar, index) => bar.addEventListener("pointerenter", () => point(index)));
  chart.addEventListener("focus", () => point(current));
  chart.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if (step) {
      event.preventDefault();
      point(current + step);
    }
  });
}

setUpTheme();
setUpFilter();
all(".bars").forEach(setUpChart);
all(".copy").forEach((button) => button.addEventListener("click", () => copy(button)));
