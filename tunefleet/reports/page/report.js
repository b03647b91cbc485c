// Fills the page from its data, and keeps it in step with the filters.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const speedup = (ratio) => (ratio >= 1 ? `${ratio.toFixed(2)}× faster` : `${(1 / ratio).toFixed(2)}× slower`);
const percent = (change) => `${Math.abs(100 * change).toFixed(1)}% ${change > 0 ? "slower" : "faster"}`;
const micros = (time) => (Math.abs(time) >= 1000 ? `${(time / 1000).toPrecision(4)} ms` : `${+time.toPrecision(4)} µs`);
const shortName = (kernel) => (Object.hasOwn(data.names, kernel) ? data.names[kernel] : kernel);

const programName = (row) => `${row.program} on ${row.device}`;

const KERNEL = { title: "Kernel", field: "kernel", show: shortName, style: "name" };
const DEVICE = { title: "Device", field: "device", unlessShared: true };
const KEY = { title: "Key", field: "key", style: "code" };
const CONFIG = { title: "Config", field: "config", style: "code" };
const TIME = { title: "Time", field: "time_us", show: micros, numeric: true };
const COMPARISONS = [
  { title: "Than baseline", field: "baseline", show: speedup, numeric: true, style: baselineStyle },
  { title: "Than default", field: "default", show: speedup, numeric: true },
  { title: "Than last time", field: "change", show: percent, numeric: true, style: (row) => (row.change > 0.05 ? "bad" : "") },
  { title: "Notes", field: "notes" },
];

const KEYS_LISTED = 3; // for each row of the table of edges
const TYPING_PAUSE_MS = 120;

let winners = []; // those that pass the filters

function baselineStyle(row) {
  if (row.baseline < 0.95) return "bad";
  return row.baseline >= 1 ? "good" : "";
}

// Draws the charts for the kernel and device model of the winner that is selected.
function showChosen(chosen) {
  byId("detail").hidden = !chosen;
  if (!chosen) return;
  const sameGroup = (row) => row.kernel === chosen.kernel && row.device === chosen.device;
  const rows = winners.filter(sameGroup);
  const group = data.groups.find(sameGroup);
  byId("chosen").textContent = `${chosen.kernel} on ${chosen.device}`;
  byId("toolchain").textContent = `In blue: ${chosen.key} (timer: ${chosen.timer}) · ${group.toolchain}`;
  speedChart(rows, chosen);
  historyChart(rows, chosen, data.nights);
  progressChart(rows, chosen);
  parametersChart(group);
}

const tables = {
  attention: new Table("attention", [
    { title: "What", field: "label", style: (row) => `label ${row.kind}` },
    KERNEL, KEY, DEVICE,
    { title: "Detail", field: "message", style: "long" },
  ], { size: 10 }),
  events: new Table("events", [
    { title: "When", field: "day" },
    { title: "What", field: "kind" },
    KERNEL, KEY, DEVICE,
    { title: "Detail", field: "message", style: "long" },
  ], { size: 10 }),
  winners: new Table("winners", [
    KERNEL, { title: "Arch", field: "arch", unlessShared: true }, DEVICE, { ...KEY, field: "label" }, CONFIG,
    TIME,
    { title: "Rate", field: "rate", numeric: true },
    ...COMPARISONS,
  ], { size: 12, choose: showChosen }),
  operations: new Table("operations", [
    { title: "Workload", field: "workload" },
    { title: "Case", field: "case", style: "code" },
    DEVICE, TIME,
    { title: "Baseline", field: "baseline_us", show: micros, numeric: true },
    ...COMPARISONS,
  ], { size: 12 }),
  edges: new Table("edges", [
    KERNEL, DEVICE,
    { title: "Parameter", field: "edge", style: "code" },
    { title: "Winners there", field: "count", numeric: true },
    { title: "Keys", field: "keys", style: "code long" },
  ], { size: 10 }),
  failures: new Table("failures", [
    { title: "Trials", field: "count", numeric: true },
    { title: "Status", field: "status" },
    KERNEL, DEVICE,
    { title: "For example", field: "message", style: "code long" },
    CONFIG,
    { title: "Trial", field: "trial", numeric: true },
  ], { size: 10 }),
};

// Counts the winners that have a parameter at one end of its range, by kernel, device model and parameter.
function edgesOf(rows) {
  const found = new Map();
  for (const { kernel, device, label: key, edges } of rows) {
    for (const edge of edges) {
      const name = JSON.stringify([kernel, device, edge]);
      if (!found.has(name)) found.set(name, { kernel, device, edge, count: 0, keys: "" });
      const row = found.get(name);
      row.count += 1;
      if (row.count <= KEYS_LISTED) row.keys += row.keys ? `; ${key}` : key;
      else if (row.count === KEYS_LISTED + 1) row.keys += "; …";
    }
  }
  return [...found.values()].sort((a, b) => b.count - a.count);
}

// Returns a test of whether a row passes the filters. A NAME=VALUE word is padded with spaces so that it must match
// whole: M=16 finds neither M=160 nor BM=16. Any other word may be part of a longer one.
function matcher() {
  const words = byId("text").value.toLowerCase().split(/\s+/).filter(Boolean).map((word) => word.replace(/^.+=.+$/, " $& "));
  const chosen = ["kernel", "device"].map((field) => [field, byId(field).value]);
  return (row) => {
    row.words ??= ` ${Object.values(row).filter((value) => typeof value === "string").join(" ")} `.toLowerCase();
    return chosen.every(([field, value]) => !value || row[field] === value) && words.every((word) => row.words.includes(word));
  };
}

// Draws the kernels of the recording or operation that is selected, and returns each one's share of its time.
function showProgram() {
  if (!byId("program")) return new Map();
  const rows = data.shares.filter((row) => programName(row) === byId("program").value);
  const [time, saved] = ["time_us", "saved_us"].map((field) => rows.reduce((sum, row) => sum + row[field], 0));
  const gain = saved > 0 ? ` Untuned they would take ${micros(time + saved)}, so they are ${speedup(1 + saved / time)}.` : "";
  const untimed = rows.filter((row) => row.saved_us === null).length;
  const unknown = untimed ? ` For ${untimed} of ${rows.length} kernels the untuned config was not timed, so no saving is counted.` : "";
  const cut = rows.length > MAX_KERNELS ? ` Each chart shows the first ${MAX_KERNELS} of ${rows.length} kernels.` : "";
  byId("program-total").textContent = `All calls of its tuned kernels take ${micros(time)}.${gain} Other work is not counted.${unknown}${cut}`;
  rankingChart("share", rows, "share", (row) => `${(100 * row.share).toFixed(1)}% · ${micros(row.time_us)}`, "accent");
  rankingChart("saved", rows, "saved_us", (row) => micros(row.saved_us), "good");
  return new Map(rows.map((row) => [row.kernel, row.share]));
}

function hasRegressed(row) {
  const [, , , alarm] = row.history.at(-1) ?? [];
  return alarm === "regression";
}

function refresh() {
  const matches = matcher();
  const shares = showProgram();
  const shareOf = (row) => shares.get(row.kernel) ?? 0;
  winners = data.winners.filter(matches).sort((a, b) => shareOf(b) - shareOf(a));
  if (!winners.includes(tables.winners.chosen)) {
    tables.winners.chosen = winners.find(hasRegressed) ?? winners[0];
  }
  tables.attention.show(data.attention.filter(matches));
  tables.events.show(data.events.filter(matches));
  tables.winners.show(winners);
  // An operation passes the filters under its own name, and under that of each kernel that it calls.
  const matchesAnyName = (row) => [row.workload, ...row.kernels].some((kernel) => matches({ ...row, kernel }));
  tables.operations.show(data.operations.filter(matchesAnyName));
  tables.edges.show(edgesOf(winners));
  tables.failures.show(data.failures.filter(matches));
  showChosen(tables.winners.chosen);
  const hours = data.hours.filter((row) => [row.device, ""].includes(byId("device").value));
  const total = hours.reduce((sum, row) => sum + row.hours, 0);
  byId("total").textContent = `${+total.toPrecision(3)} hours in trials and finals. Waiting for compiles is not counted.`;
  hoursChart(hours);
}

for (const field of ["kernel", "device"]) {
  const values = new Set([...data.groups, ...data.attention].map((row) => row[field]).filter(Boolean));
  byId(field).append(...[...values].sort(inOrder).map((value) => new Option(shortName(value), value)));
}
if (byId("program")) {
  byId("program").append(...[...new Set(data.shares.map(programName))].map((name) => new Option(name, name)));
  byId("program").onchange = refresh;
}
let refreshTimer;
byId("filters").oninput = () => {
  clearTimeout(refreshTimer);
  refreshTimer = setTimeout(refresh, TYPING_PAUSE_MS);
};
byId("filters").onsubmit = (event) => event.preventDefault();
matchMedia("(prefers-color-scheme: dark)").onchange = refresh;
refresh();
