// Everything that the cluster says reaches the page through `append`, as text nodes, and never as markup.

const POLL_MS = 1000;
const SVG_TAGS = new Set(["svg", "line", "polygon", "polyline", "text"]);
const HEALTH = { alive: ["up", "good"], dead: ["down", "bad"], absent: ["not seen yet", "warn"], left: ["stopped", "quiet"] };

const byId = (id) => document.getElementById(id);
const count = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const plural = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;
const clock = (time) => new Date(time * 1000).toLocaleTimeString([], { hourCycle: "h23" });
const byteRate = (n) => `${bytes(n)}/s`;

const CHARTS = [
  { id: "ops", format: count, base: 10, series: { ops: "per second" } },
  { id: "bytes", format: byteRate, base: 2, series: { bytes_sent: "sent", bytes_received: "received" } },
  { id: "memory", format: bytes, base: 2, series: { memory_bytes: "on all live tasks" } },
];

let latest = null;
let shownSeconds = 60;

function bytes(n) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(n, 1)) / 10));
  const scaled = n / 1024 ** power;
  return `${Number(scaled.toFixed(power && scaled < 100 ? 1 : 0))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

function make(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Leaves alone the rows that have not changed, so that text in them can be selected.
function update(parent, rows) {
  rows.forEach((row, index) => {
    const old = parent.children[index];
    if (!old) parent.append(row);
    else if (row.tagName === "TR") update(old, [...row.children]);
    else if (!old.isEqualNode(row)) old.replaceWith(row);
  });
  while (parent.children.length > rows.length) parent.lastElementChild.remove();
}

function area(points, floor, color) {
  const closed = [[points[0][0], floor], ...points, [points.at(-1)[0], floor]];
  return [make("polygon", { class: color, points: closed.join(" ") }), make("polyline", { class: color, points: points.join(" ") })];
}

function roundUp(value, base) {
  const power = base ** Math.floor(Math.log(value) / Math.log(base));
  return power * [1, 1.5, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
}

function drawChart({ id, format, base, series, pointer }) {
  const svg = byId(id).querySelector("svg");
  const { width, height } = svg.getBoundingClientRect();
  const [left, roof, floor] = [base === 2 ? 68 : 40, 8, height - 20];
  const keys = Object.keys(series);
  const samples = latest.history.filter((sample) => sample.time >= latest.time - shownSeconds);
  const top = roundUp(Math.max(base ** (base === 2 ? 10 : 1), ...samples.flatMap((each) => keys.map((key) => each[key]))), base);
  const x = (sample) => width - ((latest.time - sample.time) / shownSeconds) * (width - left);
  const y = (value) => floor - (value / top) * (floor - roof);
  const nearest = (best, each) => (Math.abs(x(each) - pointer) < Math.abs(x(best) - pointer) ? each : best);
  const picked = pointer ? samples.reduce(nearest) : samples.at(-1);
  const colors = ["first", "second"];
  svg.replaceChildren(
    ...[0, top / 2, top].flatMap((value) => [
      make("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
      make("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, value ? format(value) : "0"),
    ]),
    make("text", { x: left, y: height - 3 }, clock(latest.time - shownSeconds)),
    make("text", { x: width, y: height - 3, "text-anchor": "end" }, clock(picked.time)),
    ...keys.flatMap((key, index) => area(samples.map((each) => [x(each), y(each[key])]), floor, colors[index])),
    pointer ? make("line", { class: "cursor", x1: x(picked), x2: x(picked), y1: roof, y2: floor }) : "",
  );
  const figures = keys.flatMap((key, index) => [
    make("b", { class: colors[index] }, format(picked[key])),
    make("span", { class: "quiet" }, series[key]),
  ]);
  update(byId(id).querySelector(".now"), figures);
}

function sparkline(values) {
  const [width, height, top] = [90, 20, Math.max(1, ...values)];
  const points = values.map((value, index) => [width - 1.5 * (values.length - 1 - index), height - 1 - (value / top) * (height - 2)]);
  return make("svg", { width, height, "aria-hidden": true }, ...area(points, height, "first"));
}

function memory({ memory_bytes: used = 0, memory_limit_bytes: limit, spilled_bytes: spilled }) {
  if (!limit) return [bytes(used)];
  const meter = make("meter", { value: used / limit, low: 0.75, high: 0.9, optimum: 0 });
  const onDisk = spilled ? `, ${bytes(spilled)} spilled` : "";
  return [meter, bytes(used), make("span", { class: "quiet" }, ` of ${bytes(limit)}${onDisk}`)];
}

function taskRow({ task, address, state, counters, rates, op_rates: opRates, silent_seconds: silence }) {
  const alive = state === "alive";
  const [health, color] = alive && silence ? [`silent ${duration(silence)}`, "warn"] : HEALTH[state];
  const figures = [
    [duration((counters.uptime_ms ?? 0) / 1000)],
    [count(counters.contexts ?? 0)],
    [count(counters.tensors ?? 0)],
    memory(counters),
    [sparkline(opRates), make("span", {}, count(rates.ops))],
    [byteRate(rates.bytes_sent)],
    [byteRate(rates.bytes_received)],
    [make("span", { class: counters.errors ? "bad" : "quiet" }, count(counters.errors ?? 0))],
  ];
  return make(
    "tr",
    {},
    make("td", {}, make("code", {}, task)),
    make("td", {}, make("span", { class: `badge ${color}` }, health)),
    make("td", { class: "quiet" }, make("code", {}, address)),
    ...figures.map((cell) => (alive ? make("td", { class: "figure" }, ...cell) : make("td", { class: "figure quiet" }, "–"))),
  );
}

function errorItem({ time, task, code, message, op, source, count: times }) {
  const details = [op && `in ${op}`, times > 1 && `${times} times`, source].filter(Boolean);
  const heading = make(
    "p",
    {},
    make("code", { class: "bad" }, code),
    make("code", {}, task),
    ...details.map((text) => make("span", { class: "quiet" }, text)),
  );
  return make("li", {}, make("time", { class: "quiet" }, time === null ? "earlier" : clock(time)), make("div", {}, heading, make("p", {}, message)));
}

function showHealth(text, color) {
  if (byId("health").textContent !== text) byId("health").textContent = text;
  byId("health").className = `badge ${color}`;
  document.title = `${text} · eagerly`;
}

function draw() {
  const { tasks, errors } = latest;
  const up = tasks.filter((task) => task.state === "alive" && !task.silent_seconds);
  const down = tasks.filter((task) => task.state === "dead").length;
  const color = down ? "bad" : up.length && up.length === tasks.length ? "good" : "warn";
  showHealth(`${up.length} of ${plural(tasks.length, "task")} up`, color);
  update(byId("summary"), [make("span", {}, `coordinator ${latest.coordinator} · view ${latest.view}`)]);
  CHARTS.forEach(drawChart);
  update(byId("tasks"), tasks.map(taskRow));
  update(byId("errors"), errors.map(errorItem));
  byId("no-tasks").hidden = tasks.length > 0;
  byId("no-errors").hidden = errors.length > 0;
}

async function poll() {
  // Not a relative URL, which would inherit a password from the address bar, and then be refused.
  const url = new URL("status.json", location.origin + location.pathname);
  const response = await fetch(url, { signal: AbortSignal.timeout(5 * POLL_MS) }).catch(() => null);
  const answer = response?.ok ? await response.json().catch(() => null) : null;
  document.querySelector("main").classList.toggle("stale", !answer);
  if (!answer) return showHealth(`No answer from the coordinator${latest ? ` since ${clock(latest.time)}` : ""}`, "bad");
  latest = answer;
  draw();
}

const redrawCharts = () => latest && CHARTS.forEach(drawChart);
const buttons = document.querySelectorAll("nav button");
for (const button of buttons) {
  button.onclick = () => {
    shownSeconds = Number(button.dataset.seconds);
    for (const each of buttons) each.setAttribute("aria-pressed", each === button);
    redrawCharts();
  };
}
for (const chart of CHARTS) {
  const svg = byId(chart.id).querySelector("svg");
  svg.onpointermove = svg.onpointerleave = (event) => {
    chart.pointer = event.type === "pointermove" ? event.clientX - svg.getBoundingClientRect().left : 0;
    redrawCharts();
  };
}
addEventListener("resize", redrawCharts);

const keepPolling = () => poll().finally(() => setTimeout(keepPolling, POLL_MS));
keepPolling();
