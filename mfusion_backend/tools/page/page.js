"use strict";

const all = (root, selector) => [...root.querySelectorAll(selector)];
const tabs = all(document, "[data-view]");
const views = all(document, "main").map(setUp);
let current = views[0];

function setUp(main) {
  const rows = all(main, ".row");
  const templates = all(main, "template");
  const [overview, detail] = all(main, "section");
  const input = main.querySelector("input");
  const scroller = main.querySelector(".scroller");
  const words = rows.map((row) => `${row.textContent} ${row.dataset.words}`.toLowerCase());
  let selected = null;

  function select(number) {
    selected = number;
    const neighbours = new Set();
    for (const path of all(main, "path")) {
      const ends = path.dataset.ends.split(" ").map(Number);
      if (!path.classList.toggle("lit", ends.includes(number))) continue;
      ends.forEach((end) => neighbours.add(end));
      path.parentNode.append(path); // above the edges that share its lane
    }
    rows.forEach((row, n) => {
      row.classList.toggle("selected", n === number);
      row.classList.toggle("neighbour", neighbours.has(n));
    });
    overview.hidden = number !== null;
    detail.hidden = number === null;
    if (number === null) return;
    detail.replaceChildren(templates[number].content.cloneNode(true));
    for (const block of all(detail, "[data-text]")) {
      block.textContent = document.getElementById(`text-${block.dataset.text}`).content.textContent;
    }
    reveal(rows[number]);
  }

  // `scrollIntoView` would scroll a notebook too.
  function reveal(row) {
    const top = row.offsetTop - scroller.scrollTop;
    if (top < 0 || top + 2 * row.offsetHeight > scroller.clientHeight) {
      scroller.scrollTop = row.offsetTop - scroller.clientHeight / 2;
    }
  }

  function matches() {
    const query = input.value.trim().toLowerCase();
    return rows.map((_, n) => n).filter((n) => words[n].includes(query));
  }

  function move(direction) {
    const found = direction > 0 ? matches() : matches().reverse();
    const next = found.find((n) => selected === null || (n - selected) * direction > 0);
    if (found.length) select(next ?? found[0]);
  }

  input.addEventListener("input", () => {
    const found = new Set(matches());
    rows.forEach((row, n) => row.classList.toggle("faded", !found.has(n)));
    main.querySelector("output").value = input.value ? `${found.size} of ${rows.length}` : "";
    if (found.size) reveal(rows[found.values().next().value]);
  });
  input.addEventListener("keydown", (event) => event.key === "Enter" && move(1));
  return { main, select, move };
}

function showView(number) {
  current = views[number];
  views.forEach((view) => (view.main.hidden = view !== current));
  tabs.forEach((tab, n) => tab.setAttribute("aria-pressed", n === number));
}

document.addEventListener("click", (event) => {
  const { go, view, shows } = event.target.closest("button")?.dataset ?? {};
  if (go !== undefined) current.select(go === "" ? null : Number(go));
  if (view !== undefined) showView(Number(view));
  if (shows !== undefined) document.body.dataset.shows = shows;
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") current.select(null);
  const direction = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!direction) return;
  event.preventDefault();
  current.move(direction);
});

showView(0);
