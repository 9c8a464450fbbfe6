// Draws the report's charts with Plotly, which the page carries compressed.
"use strict";

const { runs, figures } = JSON.parse(document.getElementById("figures").textContent);
const boxes = [...document.querySelectorAll(".legend input")];
const slider = document.getElementById("smoothing");
const inView = new Set();
const drawn = new Map(); // From each chart to the controls that it last showed.

// Plotly reads some tags in a label, so a user's text is escaped for it too.
const asText = (text) => text.replace(/[&<>]/g, (sign) => `&#${sign.charCodeAt(0)};`);

// An exponential moving average, corrected so that it doesn't start from 0.
function smooth(values, weight) {
  let sum = 0;
  let total = 0;
  return values.map((value) => (sum = sum * weight + value) / (total = total * weight + 1));
}

function curve(trace, weight) {
  const run = runs[trace.meta];
  return {
    ...trace,
    y: smooth(trace.y, weight),
    name: asText(run.name),
    meta: run.lines.map(asText).join("<br>"),
    visible: boxes[trace.meta]?.checked ?? true,
    line: { color: run.colour, width: 1.6, dash: run.is_pruned ? "dot" : "solid" },
    marker: { size: 5 },
    hovertemplate: "<b>%{y}</b> at step %{x}<br>%{meta}<extra></extra>",
  };
}

// Only charts in view are drawn, so that a long page answers at once.
function draw() {
  const controls = JSON.stringify([slider?.value, boxes.map((box) => box.checked)]);
  for (const chart of inView) {
    if (drawn.get(chart) === controls) continue;
    drawn.set(chart, controls);
    const { data, layout, smooths } = figures[chart.dataset.figure];
    const weight = smooths ? Number(slider.value) : 0;
    const axis = { automargin: true, zeroline: false, gridcolor: "#edf0f3", exponentformat: "e" };
    Plotly.react(
      chart,
      data.map((trace) => ("meta" in trace ? curve(trace, weight) : trace)),
      {
        margin: { l: 10, r: 8, t: 8, b: 10 },
        font: { family: "system-ui, sans-serif", size: 11, color: "#56606b" },
        hovermode: "closest",
        showlegend: false,
        uirevision: "kept",
        ...layout,
        xaxis: { ...axis, showgrid: false, ...layout.xaxis },
        yaxis: { ...axis, ...layout.yaxis },
      },
      { displayModeBar: false, responsive: true },
    );
  }
}

async function start() {
  const packed = atob(document.getElementById("library").textContent);
  const bytes = new Uint8Array(packed.length).map((_, at) => packed.charCodeAt(at));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const library = document.createElement("script");
  library.textContent = await new Response(stream).text();
  document.head.append(library);

  const watch = (changes) => {
    for (const { target, isIntersecting } of changes) inView[isIntersecting ? "add" : "delete"](target);
    draw();
  };
  const observer = new IntersectionObserver(watch, { rootMargin: "300px" });
  for (const chart of document.querySelectorAll(".chart")) observer.observe(chart);
  document.addEventListener("input", () => requestAnimationFrame(draw));
  for (const button of document.querySelectorAll("button[data-first]")) {
    button.addEventListener("click", () => {
      boxes.forEach((box, place) => (box.checked = place < Number(button.dataset.first)));
      draw();
    });
  }
}

start();
