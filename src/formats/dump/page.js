// Draws the plan that docs/dump.md describes. Names from the model only ever become text nodes or canvas text.
"use strict";

const $ = (id) => document.getElementById(id);
const plan = JSON.parse($("plan").textContent);
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const clamp = (x, lo, hi) => Math.min(Math.max(x, lo), hi);

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function sizeText(bytes) {
  const power = clamp(Math.floor(Math.log2(bytes) / 10), 0, 4);
  return `${Number((bytes / 1024 ** power).toFixed(2))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const timeText = (ms) => `${Number(ms.toPrecision(3))} ms`;
const typeText = (tensor) => `${tensor.type} ${tensor.shape.join("\u00d7") || "scalar"}`;
const workText = (step) =>
  [step.primitive !== "map" && step.detail, step.fused.join(" ")].filter(Boolean).join(" + ") || "copy";
const listText = (names) => names.slice(0, 8).join(", ") + (names.length > 8 ? ` and ${names.length - 8} more` : "");

// ---- The plan, with time counted in steps ----

const startOf = (stage) => plan.stages[stage].first_step;
const endOf = (stage) => startOf(stage) + plan.stages[stage].step_count;
const stepsText = (from, to) => (to - from > 1 ? `steps ${from} to ${to - 1}` : `step ${from}`);

const steps = plan.steps.map((step, index) => ({
  ...step,
  index,
  live_bytes: plan.stages[step.stage].live_bytes,
  words: [step.name, step.solver, step.ops, workText(step)].join("\n").toLowerCase(),
}));

const boxes = plan.buffers
  .filter((buffer) => buffer.class === "temporary" && buffer.size)
  .map((buffer) => {
    const writers = buffer.writers.map((index) => steps[index]);
    const words = [buffer.name.toLowerCase(), ...writers.map((step) => step.words)].join("\n");
    return { ...buffer, writers, words, from: startOf(buffer.first), to: endOf(buffer.last) };
  });

const everything = { left: 0, right: Math.max(steps.length, 1), bottom: 0, top: (plan.arena_bytes || 64) * 1.08 };
const state = { view: everything, query: "", hovered: null, drag: null };
const matches = (item) => item.words.includes(state.query);

// ---- Charts ----

const MARGIN = { left: 72, right: 16, top: 8, bottom: 44 };

function ticks(lo, hi, step) {
  const first = Math.ceil(lo / step);
  return Array.from({ length: Math.floor(hi / step) - first + 1 }, (_, i) => (first + i) * step);
}

const byteTicks = (lo, hi) => ticks(lo, hi, 2 ** Math.max(Math.ceil(Math.log2((hi - lo) / 7)), 0));

function decimalTicks(lo, hi, count, least) {
  const rough = Math.max((hi - lo) / count, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  return ticks(lo, hi, power * [1, 2, 5, 10].find((factor) => factor * power >= rough));
}

// Converts between a view's units and the canvas's pixels.
function scales(canvas, view) {
  const width = canvas.clientWidth - MARGIN.left - MARGIN.right;
  const height = canvas.clientHeight - MARGIN.top - MARGIN.bottom;
  const [across, up] = [view.right - view.left, view.top - view.bottom];
  return {
    width,
    height,
    x: (value) => MARGIN.left + ((value - view.left) / across) * width,
    y: (value) => MARGIN.top + ((view.top - value) / up) * height,
    at(event) {
      const frame = canvas.getBoundingClientRect();
      const x = (event.clientX - frame.left - MARGIN.left) / width;
      const y = (event.clientY - frame.top - MARGIN.top) / height;
      return { x: view.left + x * across, y: view.top - y * up };
    },
  };
}

// Clears the canvas and draws the axes, each given as {ticks, text}.
function beginChart(canvas, view, across, up, caption) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const pen = canvas.getContext("2d");
  const scale = scales(canvas, view);
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle", textAlign: "right" });
  Object.assign(pen, { fillStyle: colour("quiet"), strokeStyle: colour("rule") });
  for (const tick of up.ticks) {
    pen.fillText(up.text(tick), MARGIN.left - 6, scale.y(tick));
    pen.strokeRect(MARGIN.left, Math.round(scale.y(tick)) + 0.5, scale.width, 0);
  }
  pen.textAlign = "center";
  for (const tick of across.ticks) pen.fillText(across.text(tick), scale.x(tick), scale.y(view.bottom) + 19);
  pen.fillText(caption, MARGIN.left + scale.width / 2, scale.y(view.bottom) + 35);
  return { pen, ...scale };
}

function drawLabel(pen, text, left, right, middle) {
  const room = Math.floor((right - left - 6) / 6.5);
  if (room < Math.min(text.length, 9)) return;
  pen.fillText(text.length > room ? `\u2026${text.slice(1 - room)}` : text, (left + right) / 2, middle);
}

function drawBoxes({ pen, x, y }, view) {
  const colours = Object.fromEntries(["tensor", "window", "scratch", "ink"].map((name) => [name, colour(name)]));
  for (const box of boxes) {
    const [from, to] = [Math.max(box.from, view.left), Math.min(box.to, view.right)];
    const [low, high] = [Math.max(box.offset, view.bottom), Math.min(box.offset + box.size, view.top)];
    if (from >= to || low >= high) continue;
    const [width, height] = [x(to) - x(from), y(low) - y(high)];
    const shape = [x(from), y(high), Math.max(width - 1, width / 2, 0.5), Math.max(height - 1, height / 2, 0.5)];
    pen.globalAlpha = matches(box) ? 1 : 0.18;
    pen.fillStyle = colours[box.kind];
    pen.fillRect(...shape);
    pen.fillStyle = pen.strokeStyle = colours.ink;
    if (box === state.hovered || (state.query && matches(box))) pen.strokeRect(...shape);
    if (height >= 14) drawLabel(pen, box.name, x(from), x(to), y((low + high) / 2));
  }
  pen.globalAlpha = 1;
}

// The curve's risers are faint, so that they do not hide the buffers.
function drawStages({ pen, x, y }, view) {
  const [ink, chain] = [colour("ink"), colour("chain")];
  Object.assign(pen, { strokeStyle: ink, lineWidth: 1 });
  pen.beginPath();
  plan.stages.forEach((stage, index) => {
    const [from, to, level] = [x(startOf(index)), x(endOf(index)), y(Math.max(stage.live_bytes, view.bottom))];
    pen.fillStyle = chain;
    if (stage.step_count > 1) pen.fillRect(from + 1, y(view.bottom) + 4, Math.max(to - from - 3, 1), 5);
    pen.fillStyle = ink;
    pen.fillRect(from, level - 1, to - from, 2);
    pen.lineTo(from, level);
    pen.lineTo(to, level);
  });
  pen.globalAlpha = 0.25;
  pen.stroke();
  pen.globalAlpha = 1;
}

function drawPeak({ pen, x, y }, view) {
  if (!plan.bound_bytes) return;
  const [from, to, top] = [startOf(plan.peak_stage), endOf(plan.peak_stage), y(plan.bound_bytes)];
  const label = `peak: ${sizeText(plan.bound_bytes)} in ${stepsText(from, to)}`;
  const isLate = from > (view.left + view.right) / 2;
  Object.assign(pen, { fillStyle: colour("peak"), font: "bold 12px system-ui, sans-serif" });
  pen.fillRect(x(from), top - 2, Math.max(x(to) - x(from), 3), 4);
  pen.textAlign = isLate ? "right" : "left";
  pen.fillText(label, x(isLate ? to : from), top - 12);
}

function drawMap() {
  const { view, drag } = state;
  const across = { ticks: decimalTicks(view.left, view.right, 14, 1), text: String };
  const chart = beginChart($("map"), view, across, { ticks: byteTicks(view.bottom, view.top), text: sizeText }, "step");
  const { pen, x, y } = chart;
  pen.beginPath();
  pen.rect(MARGIN.left, 0, chart.width, y(view.bottom) + 10);
  pen.clip();
  drawBoxes(chart, view);
  drawStages(chart, view);
  drawPeak(chart, view);
  if (drag) {
    const { from, to } = drag;
    pen.strokeRect(x(from.x), y(from.y), x(to.x) - x(from.x), y(to.y) - y(from.y));
  }
  $("range").textContent = `Showing ${stepsText(Math.floor(view.left), Math.ceil(view.right))}.`;
}

const tradeoffView = {
  left: 0,
  bottom: 0,
  right: Math.max(plan.arena_bytes, ...plan.tradeoff.map((point) => point.arena_bytes), 64) * 1.1,
  top: Math.max(plan.estimated_ms, ...plan.tradeoff.map((point) => point.estimated_ms), 1e-6) * 1.25,
};

// A plan serves every limit from its own size up to the next plan's, hence the stairs.
function drawTradeoff() {
  const view = tradeoffView;
  const across = { ticks: byteTicks(0, view.right), text: sizeText };
  const up = { ticks: decimalTicks(0, view.top, 5, 0), text: timeText };
  const { pen, x, y } = beginChart($("tradeoff"), view, across, up, "arena limit");
  Object.assign(pen, { strokeStyle: colour("ink"), fillStyle: colour("ink"), lineWidth: 1.5 });
  pen.beginPath();
  plan.tradeoff.forEach((point, index) => {
    pen.lineTo(x(point.arena_bytes), y(point.estimated_ms));
    pen.lineTo(x(plan.tradeoff[index + 1]?.arena_bytes ?? view.right), y(point.estimated_ms));
    pen.fillRect(x(point.arena_bytes) - 3, y(point.estimated_ms) - 3, 6, 6);
  });
  pen.stroke();
  pen.fillStyle = colour("peak");
  pen.fillRect(x(plan.arena_bytes) - 4, y(plan.estimated_ms) - 4, 8, 8);
  pen.fillText("this plan", x(plan.arena_bytes), y(plan.estimated_ms) + 15);
}

// ---- Zoom and hover ----

function fitted(lo, hi, least, whole) {
  const size = clamp(hi - lo, Math.min(least, whole), whole);
  const start = clamp((lo + hi - size) / 2, 0, whole - size);
  return [start, start + size];
}

function show(view) {
  const [left, right] = fitted(view.left, view.right, 2, everything.right);
  const [bottom, top] = fitted(view.bottom, view.top, 256, everything.top);
  state.view = { left, right, bottom, top };
  drawMap();
}

function zoomTime(factor, centre = (state.view.left + state.view.right) / 2) {
  const { left, right } = state.view;
  show({ ...state.view, left: centre + (left - centre) * factor, right: centre + (right - centre) * factor });
}

function showSteps(from, to) {
  const margin = Math.max((to - from) / 2, 8);
  show({ ...everything, left: from - margin, right: to + margin });
  $("map").scrollIntoView({ block: "nearest" });
}

function showTooltip(event, lines) {
  const tip = Object.assign($("tooltip"), { hidden: !lines, textContent: lines?.filter(Boolean).join("\n") });
  tip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24), 0)}px`;
  tip.style.top = `${Math.max(Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8), 0)}px`;
}

function describeBox(box) {
  return [
    box.name,
    `${{ tensor: "Whole tensor", window: "Sliding window", scratch: "Scratch" }[box.kind]}, ` +
      `${sizeText(box.size)} at offset ${box.offset}, live in ${stepsText(box.from, box.to)}`,
    box.shape && typeText(box),
    `Written by ${listText(box.writers.map((step) => `${step.index} (${step.solver})`))}`,
    box.ops && `From ${box.ops}`,
  ];
}

function describeStep(step) {
  if (!step) return null;
  return [`Step ${step.index}: ${step.name}`, workText(step), typeText(step), `${sizeText(step.live_bytes)} live`];
}

function watchMap(map) {
  const at = (event) => scales(map, state.view).at(event);
  map.onpointerdown = (event) => (state.drag = { from: at(event), to: at(event), start: event });
  map.onpointermove = (event) => {
    const { x, y } = at(event);
    const box = !state.drag && boxes.find((b) => b.from <= x && x < b.to && b.offset <= y && y < b.offset + b.size);
    const changed = state.drag || box !== state.hovered;
    state.hovered = box;
    if (state.drag) state.drag.to = { x, y };
    showTooltip(event, state.drag ? null : box ? describeBox(box) : describeStep(steps[Math.floor(x)]));
    if (changed) drawMap();
  };
  onpointerup = onpointercancel = (event) => {
    if (!state.drag) return;
    const { from, to, start } = state.drag;
    const view = { ...state.view };
    state.drag = null;
    if (Math.abs(event.clientX - start.clientX) > 8) [view.left, view.right] = [from.x, to.x].sort((a, b) => a - b);
    if (Math.abs(event.clientY - start.clientY) > 8) [view.bottom, view.top] = [from.y, to.y].sort((a, b) => a - b);
    show(view);
  };
  map.onpointerleave = (event) => {
    state.hovered = null;
    showTooltip(event, null);
    drawMap();
  };
  map.onwheel = (event) => {
    const pan = (event.deltaX / map.clientWidth) * (state.view.right - state.view.left);
    if (event.ctrlKey) zoomTime(2 ** (event.deltaY / 200), at(event).x);
    else show({ ...state.view, left: state.view.left + pan, right: state.view.right + pan });
    return !event.ctrlKey && !event.deltaX;
  };
  map.ondblclick = $("reset").onclick = () => show(everything);
  $("zoom-in").onclick = () => zoomTime(0.5);
  $("zoom-out").onclick = () => zoomTime(2);
}

function watchTradeoff(chart) {
  chart.onpointerleave = (event) => showTooltip(event, null);
  chart.onpointermove = (event) => {
    const limit = scales(chart, tradeoffView).at(event).x;
    const point = plan.tradeoff.findLast((p) => p.arena_bytes <= limit);
    const summary = point && `${sizeText(point.arena_bytes)}, about ${timeText(point.estimated_ms)}`;
    showTooltip(event, point ? [`--arena-limit ${point.arena_bytes}`, summary] : ["No plan fits"]);
  };
}

// ---- Tables ----

const PAGE_ROWS = 300;

// A column is {title, value, text, style}. Returns a function that shows rows.
function makeTable(table, columns, onClick) {
  const [head, body, foot] = [add(add(table, "thead"), "tr"), add(table, "tbody"), add(table, "tfoot")];
  let [rows, sorting, limit] = [[], null, PAGE_ROWS];

  function fill() {
    const order = (a, b) => (sorting.value(a) > sorting.value(b)) - (sorting.value(a) < sorting.value(b));
    const sorted = sorting ? [...rows].sort((a, b) => order(a, b) * sorting.sign) : rows;
    body.replaceChildren();
    for (const row of sorted.slice(0, limit)) {
      const line = Object.assign(add(body, "tr"), { onclick: () => onClick(row) });
      for (const { value, text = String, style } of columns) {
        add(line, "td", text(value(row)), style).title = value(row);
      }
    }
    foot.hidden = rows.length <= limit;
  }

  for (const column of columns) {
    const cell = add(head, "th", "", column.style);
    add(cell, "button", column.title).onclick = () => {
      const sign = sorting?.value === column.value ? -sorting.sign : column.style === "number" ? -1 : 1;
      sorting = { value: column.value, sign };
      for (const other of head.children) other.removeAttribute("aria-sort");
      cell.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      fill();
    };
  }
  const more = Object.assign(add(add(foot, "tr"), "td"), { colSpan: columns.length });
  add(more, "button", "Show more").onclick = () => fill((limit *= 3));
  return (shown) => fill((rows = shown));
}

const bytesColumn = (title, value) => ({ title, value, text: (n) => (n ? sizeText(n) : ""), style: "number" });
const timeColumn = (title, value) => ({ title, value, text: (ms) => ms.toFixed(3), style: "number" });

const showStepRows = makeTable($("steps"), [
  { title: "Step", value: (step) => step.index, style: "number" },
  { title: "Result", value: (step) => step.name, style: "long" },
  { title: "Type", value: typeText },
  { title: "Solver", value: (step) => step.solver },
  { title: "Work", value: workText, style: "long" },
  {
    title: "Chain",
    value: (step) => (step.chained ? startOf(step.stage) : -1),
    text: (first) => (first < 0 ? "" : `from ${first}`),
  },
  { title: "In place", value: (step) => (step.in_place ? "yes" : "") },
  bytesColumn("Scratch", (step) => step.scratch_bytes),
  bytesColumn("Live", (step) => step.live_bytes),
  timeColumn("Estimated ms", (step) => step.estimated_ms),
  ...("measured_ms" in plan ? [timeColumn("Measured ms", (step) => step.measured_ms)] : []),
], (step) => showSteps(step.index, step.index + 1));

const showPeakRows = makeTable($("peak"), [
  bytesColumn("Size", (box) => box.size),
  { title: "Kind", value: (box) => box.kind },
  { title: "Buffer", value: (box) => box.name, style: "long" },
  { title: "From", value: (box) => box.ops, style: "long" },
], (box) => showSteps(box.from, box.to));

function search() {
  state.query = $("search").value.trim().toLowerCase();
  const found = steps.filter(matches);
  $("found").textContent = state.query && `${boxes.filter(matches).length} buffers, ${found.length} steps`;
  showStepRows(found);
  drawMap();
}

// ---- Start ----

function showTotals() {
  document.title = $("title").textContent = plan.title || "snug plan";
  const time = "measured_ms" in plan ? timeText(plan.measured_ms) : `about ${timeText(plan.estimated_ms)}`;
  const counts = `${steps.length} steps in ${plan.stages.length} stages`;
  $("subtitle").textContent = `${counts}, ${time}, threads: ${plan.threads}`;
  const totals = {
    Arena: plan.arena_bytes,
    "Its lower bound": plan.bound_bytes,
    "Ref-counted reuse": plan.refcount_bytes,
    "No reuse": plan.no_reuse_bytes,
    Persistent: plan.persistent_bytes,
    "Inputs and outputs": plan.external_bytes,
  };
  for (const [title, bytes] of Object.entries(totals)) {
    const tile = add($("totals"), "div");
    add(tile, "dt", title);
    add(tile, "dd", sizeText(bytes)).title = `${bytes} bytes`;
  }
}

function drawCharts() {
  drawMap();
  if (plan.tradeoff.length) drawTradeoff();
}

showTotals();
const atPeak = boxes.filter((box) => box.first <= plan.peak_stage && plan.peak_stage <= box.last);
showPeakRows(atPeak.sort((a, b) => b.size - a.size));
$("tradeoff-section").hidden = !plan.tradeoff.length;
$("search").oninput = search;
watchMap($("map"));
watchTradeoff($("tradeoff"));
onresize = matchMedia("(prefers-color-scheme: dark)").onchange = drawCharts;
search();
drawCharts();
