// Draws the report's charts with Plotly, which the page carries compressed.

const { runs, figures } = JSON.parse(document.getElementById("figures")?.textContent ?? "{}");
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

// A setting's line, after the band between its lowest and highest seed.
function curve({ low, high, of, ...trace }, weight) {
  const run = runs[trace.meta];
  const visible = boxes[trace.meta]?.checked ?? true;
  const kind = [low && "mean of seeds", of > 1 && `mean of ${of} steps`].filter(Boolean).join(", ");
  const value = weight ? "<b>%{customdata:.4~g}</b> at step %{x}, smoothed %{y}" : "<b>%{y}</b> at step %{x}";
  const line = {
    ...trace,
    y: smooth(trace.y, weight),
    customdata: trace.y,
    name: asText(run.name),
    meta: run.lines.map(asText).join("<br>"),
    visible,
    line: { color: run.colour, width: 1.6, dash: run.is_pruned ? "dot" : "solid" },
    marker: { size: 5 },
    hovertemplate: `${value}${kind && ` (${kind})`}<br>%{meta}<extra></extra>`,
  };
  if (!low) return [line];
  const x = [...trace.x, ...[...trace.x].reverse()];
  const y = [...smooth(high, weight), ...smooth(low, weight).reverse()];
  const band = { x, y, visible, mode: "none", fill: "toself", fillcolor: `${run.colour}30`, hoverinfo: "skip" };
  return [band, line];
}

// Charts in view are drawn first, so that a long page answers at once.
function draw(charts = inView) {
  const style = getComputedStyle(document.documentElement);
  const [text, grid] = ["--soft", "--line"].map((name) => style.getPropertyValue(name).trim());
  const controls = JSON.stringify([slider?.value, boxes.map((box) => box.checked), text]);
  for (const chart of charts) {
    if (drawn.get(chart) === controls) continue;
    drawn.set(chart, controls);
    const { data, layout, smooths } = figures[chart.dataset.figure];
    const weight = smooths ? Number(slider.value) : 0;
    // On a phone, a swipe must scroll the page and not zoom the chart.
    const fixedrange = matchMedia("(pointer: coarse), (max-width: 700px)").matches;
    const axis = { automargin: true, zeroline: false, gridcolor: grid, exponentformat: "e", fixedrange };
    Plotly.react(
      chart,
      data.flatMap((trace) => ("meta" in trace ? curve(trace, weight) : [trace])),
      {
        margin: { l: 10, r: 8, t: 8, b: 10 },
        font: { family: "system-ui, sans-serif", size: 11, color: text },
        paper_bgcolor: "rgba(0,0,0,0)",
        plot_bgcolor: "rgba(0,0,0,0)",
        hovermode: "closest",
        dragmode: fixedrange ? false : "zoom",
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
  const charts = document.querySelectorAll(".chart");
  for (const chart of charts) observer.observe(chart);
  addEventListener("beforeprint", () => draw(charts));
  matchMedia("print").addEventListener("change", () => draw(charts));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => draw());
  document.addEventListener("input", () => requestAnimationFrame(() => draw()));
  for (const button of document.querySelectorAll("button[data-first]")) {
    button.addEventListener("click", () => {
      boxes.forEach((box, place) => (box.checked = place < Number(button.dataset.first)));
      draw();
    });
  }
}

if (figures) start();
