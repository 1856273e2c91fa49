// Keys, ids and errors are other people's text. They reach the page only as
// textContent, with their invisible characters spelled out.

const maxText = 500;
let state, previous, lags = [];

const count = (n) => Math.round(n).toLocaleString("en");

function visible(text) {
  const cut = text.length > maxText ? text.slice(0, maxText) + "…" : text;
  return cut.replace(/[\p{C}\p{Zl}\p{Zp}]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);
}

function duration(ms) {
  const s = Math.max(0, Math.floor(ms / 1000));
  if (s < 60) return `${s}s`;
  if (s < 3600) return `${Math.floor(s / 60)}m ${s % 60}s`;
  return `${Math.floor(s / 3600)}h ${Math.floor(s / 60) % 60}m`;
}

function fill(element, fields) {
  for (const [name, value] of Object.entries(fields)) {
    const target = element.querySelector(`[data-field=${name}]`);
    const text = visible(String(value));
    if (target.textContent !== text) target.textContent = text;
  }
}

// sync gives parent one copy of a template for each item. An item keeps its
// element, so that focus and selection survive a refresh.
function sync(parent, template, items, identify, draw) {
  const old = new Map([...parent.children].map((element) => [element.dataset.id, element]));
  const elements = items.map((item, i) => {
    const id = JSON.stringify(identify(item, i));
    const element = old.get(id) ?? document.getElementById(template).content.firstElementChild.cloneNode(true);
    old.delete(id);
    element.dataset.id = id;
    draw(element, item, i);
    return element;
  });
  old.forEach((element) => element.remove());
  elements.forEach((element, i) => parent.children[i] === element || parent.insertBefore(element, parent.children[i] ?? null));
}

const settled = (c) => c.applied + c.duplicates + c.filtered + c.discarded + c.dead_lettered + c.skipped;

function rate(now, before) {
  const seconds = (new Date(state.time) - new Date(previous?.time)) / 1000;
  return now >= before && seconds > 0 ? count((now - before) / seconds) : "–";
}

function status(c) {
  if (!c.ready) return "not ready";
  if (c.paused) return "paused";
  return c.partitions?.length ? "running" : "standby";
}

function drawConsumer(section, c, i) {
  const before = previous?.consumers[i];
  const lag = lags[i];
  const lagText = (n) => (n === undefined || lag.error ? "–" : (lag.at_least ? "≥ " : "") + count(n));
  fill(section, {
    name: `${c.topic} / ${c.group}`,
    status: status(c),
    rate: rate(settled(c), before && settled(before)),
    lag: lagText(lag?.messages.reduce((a, b) => a + b, 0)),
    in_flight: count(c.in_flight),
    buffered: count(c.buffered),
    parked: count(c.parked_messages),
    oldest: duration(c.oldest_ns / 1e6),
    totals: ["applied", "duplicates", "filtered", "discarded", "dead_lettered", "skipped", "failures"]
      .map((name) => `${name.replace("_", "-")} ${count(c[name])}`)
      .concat(lag?.error ? [`lag unknown: ${lag.error}`] : []).join(" · "),
    stuck: c.stuck.length === 0 ? "No stuck keys"
      : `Stuck keys: ${count(c.stuck_keys)}` + (c.stuck.length < c.stuck_keys ? ` (the oldest ${c.stuck.length})` : ""),
  });
  section.querySelector(".badge").classList.toggle("bad", !c.ready || c.paused);
  section.querySelector("[data-field=stuck]").classList.toggle("bad", c.stuck.length > 0);

  const table = (name, items, identify, draw) => sync(section.querySelector(`.${name} tbody`), name, items, identify, draw);
  table("stuck", c.stuck, (k) => [k.key, k.key_base64], (row, k) => drawStuck(row, c, k));
  table("busiest", c.busiest, (_, rank) => rank, (row, k) => fill(row, { key: k.key, buffered: count(k.buffered) }));
  table("partitions", c.partitions ?? [], (_, n) => n, (row, p) => {
    const own = p.topic === c.topic;
    fill(row, {
      partition: own ? p.partition : `${p.topic} ${p.partition}`,
      rate: rate(p.settled, before?.partitions?.find((q) => q.topic === p.topic && q.partition === p.partition)?.settled),
      buffered: count(p.buffered),
      lag: lagText(own ? lag?.messages[p.partition] : undefined),
    });
  });
}

function drawStuck(row, c, k) {
  fill(row, {
    key: k.key,
    state: (k.missing ? "gap" : k.held ? "held" : "retrying") + (k.parked ? ", parked" : ""),
    age: duration(new Date(state.time) - new Date(k.since)),
    attempts: count(k.attempts),
    backlog: count(k.backlog),
    error: k.error ?? "",
  });
  const action = { topic: c.topic, group: c.group, key: k.key, id: k.id, key_base64: k.key_base64, id_base64: k.id_base64 };
  const key = visible(k.key);
  const message = `message ${visible(k.id ?? "")} of ${key}`;
  row.querySelector(".retry").hidden = Boolean(k.missing);
  row.querySelector(".retry").onclick = () => act("retry", action, `Retrying ${key}.`);
  row.querySelector(".skip").onclick = () => {
    if (confirm(`Skip ${message}? Its effect will not be applied.`)) act("skip", action, `Skipped ${message}.`);
  };
}

async function request(path, options) {
  // The page's address may hold a login, which fetch refuses in a URL.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, { signal: AbortSignal.timeout(15000), ...options });
  if (!response.ok) throw new Error((await response.text()).trim() || response.statusText);
  return response;
}

async function act(verb, action, success) {
  const notice = document.getElementById("notice");
  const error = await request(verb, {
    method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(action),
  }).then(() => null, (e) => e);
  notice.textContent = error ? visible(`Could not ${verb}: ${error.message}`) : success;
  notice.classList.toggle("bad", Boolean(error));
}

function connection(text, offline) {
  const element = document.getElementById("connection");
  if (element.textContent !== text) element.textContent = text;
  element.classList.toggle("bad", offline);
  document.body.classList.toggle("offline", offline);
}

async function poll(path, interval, success, failure) {
  for (;;) {
    await request(path).then((response) => response.json()).then(success).catch(failure);
    await new Promise((resolve) => setTimeout(resolve, interval));
  }
}

poll("state", 1000, (next) => {
  [previous, state] = [state, next];
  connection(state.actions ? "Live" : "Live, read-only", false);
  document.body.classList.toggle("read-only", !state.actions);
  sync(document.querySelector("main"), "consumer", state.consumers, (_, i) => i, drawConsumer);
}, (error) => connection(visible(`No answer; these figures are old: ${error.message}`), true));

// The lag comes from the broker, so it is asked for less often, and apart.
poll("lag", 5000, (next) => { lags = next; }, () => { lags = []; });
