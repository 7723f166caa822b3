// The address is the page's only state. Controls change the address, and `show` draws what it says.
const FILTERS = ["architecture", "property", "status"];
const BUGS_AT_FIRST = 8;
const STATUS_OF_STATE = {new: "failed", known: "known", already_there: "known", fixed: "passed"};

const one = selector => document.querySelector(selector);
const all = selector => [...document.querySelectorAll(selector)];
const form = one("#filters");
const causes = new Map(DATA.causes.map(cause => [cause.id, cause]));
const ledger = new Map(DATA.ledger.map(bug => [bug.id, bug]));

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

const address = state => "#" + new URLSearchParams(Object.entries(state).filter(([, value]) => value));
const current = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const filters = () => Object.fromEntries(FILTERS.map(name => [name, form.elements[name].value]));
const link = (state, text) => element("a", {href: address(state)}, text);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** "Gemma 2" and "GPT-2" find Gemma2ForCausalLM and GPT2LMHeadModel. A full name finds only itself. */
function matching(query = "") {
  const plain = text => text.toLowerCase().replace(/[\s_.-]/g, "");
  const keys = Object.keys(DATA.models);
  if (keys.includes(query)) return [query];
  return keys.filter(key => plain(key).includes(plain(query)));
}

function show() {
  const state = current();
  for (const name of FILTERS) {
    const control = form.elements[name];
    if (control.value !== (state[name] ?? "")) control.value = state[name] ?? "";
    if (control.selectedIndex === -1) control.value = "";  // A link from another report may name what this one lacks.
  }
  const {architecture, property, status} = filters();
  const keys = matching(architecture);
  const cells = keys
    .flatMap(key => Object.entries(DATA.models[key].cells).map(([name, cell]) => ({key, name, ...cell})))
    .filter(cell => (!property || cell.name === property) && (!status || cell.status === status));
  showMatches(state, keys);
  showModel(architecture && keys.length === 1 ? keys[0] : null, cells, state.at);
  showBugs(state, keys, property, status);
  showColumns(property);
  showRows(cells);
  showErrors(cells);
  showGaps(keys, cells, property || status);
  for (const anchor of all("[data-section]")) anchor.href = address({...filters(), section: anchor.dataset.section});
}

function showMatches({architecture, bug}, keys) {
  const parts = [];
  if (bug && !causes.has(bug)) parts.push(`This report has no bug with the id “${bug}”. `);
  if (architecture && !keys.length) {
    parts.push(`No architecture in this report matches “${architecture}”. Try a family's name, without a size.`);
  } else if (architecture && keys.length > 1) {
    parts.push(`${keys.length} architectures match. See what is safe on `);
    parts.push(...keys.slice(0, 12).flatMap((key, index) => [index ? ", " : "", link({architecture: key}, key)]));
    parts.push(keys.length > 12 ? ", or on another in the table." : ".");
  }
  one("#matches").replaceChildren(...parts);
}

function showModel(key, cells, chosen) {
  const section = one("#model");
  section.hidden = !key;
  if (!key) return section.replaceChildren();
  const model = DATA.models[key];
  const bugLine = (lead, id) => element("p", {}, lead, link({architecture: key, bug: id}, causes.get(id).sentence));
  const line = (cell, claim) => element("div", {className: `line${cell.name === chosen ? " chosen" : ""}`},
    element("code", {}, cell.name),
    element("span", {}, element("span", {className: `chip ${cell.look}`}, cell.label)),
    element("div", {},
      ...cell.causes.map(id => bugLine("", id)),
      ...cell.blockers.map(id => bugLine("Blocked by: ", id)),
      element("p", {className: "small"}, claim, " ", element("span", {className: "quiet"}, cell.note)),
      ...cell.reasons.map(reason => element("p", {className: "small quiet"}, `– ${reason}`))));
  section.replaceChildren(
    element("h2", {}, `What is safe on ${key}`),
    element("p", {}, model.summary),
    ...unseenBugs(model),
    ...hooks(model),
    ...DATA.groups.flatMap(([group, members]) => {
      const lines = members.flatMap(([name, claim]) => cells.filter(c => c.name === name).map(c => line(c, claim)));
      return lines.length ? [element("h3", {className: "group"}, group), ...lines] : [];
    }),
  );
}

const folded = (title, ...children) => element("details", {}, element("summary", {}, title), ...children);

function unseenBugs({unseen, unseenShared}) {
  const entries = ids => ids.map(id => ledger.get(id)).map(bug => folded(`${bug.title} (${bug.harm})`,
    element("p", {className: "small"}, `When: ${bug.condition}`), element("p", {className: "small"}, bug.cause)));
  const group = (ids, where) => ids.length && folded(`${counted(ids.length, "known bug")} ${where} that this run did not hit`,
    element("ul", {}, ...entries(ids).map(entry => element("li", {}, entry))));
  return [group(unseen, "of this architecture"), group(unseenShared, "in shared code")].filter(Boolean);
}

function hooks(model) {
  const list = ([title, names]) => element("li", {}, `${title} (${names.length}): `, element("code", {}, names.join(", ")));
  return model.hooks.length ? [folded("Which hooks were compared", element("ul", {}, ...model.hooks.map(list)))] : [];
}

function showBugs(state, keys, property, status) {
  const wanted = cause => cause.architectures.some(key => keys.includes(key))
    && (!property || cause.properties.includes(property))
    && (!status || STATUS_OF_STATE[cause.state] === status);
  let count = 0, withheld = 0;
  for (const item of all(".cause")) {
    const cause = causes.get(item.dataset.id), named = cause.id === state.bug;
    const matches = named || wanted(cause);
    count += matches;
    const beyond = matches && !named && !state.all && cause.state === "known" && count > BUGS_AT_FIRST;
    withheld += beyond;
    item.hidden = !matches || beyond;
    if (named) item.open = true;
  }
  one("#count").textContent = count === causes.size ? count : `${count} of ${causes.size}`;
  one("#no-bugs").hidden = count > 0;
  one("#more").hidden = !withheld;
  one("#more").textContent = `Show ${counted(withheld, "more known bug")}`;
}

function showColumns(property) {
  for (const item of all("[data-property]")) item.hidden = Boolean(property) && item.dataset.property !== property;
  for (const item of all("[data-group]")) {
    const [, members] = DATA.groups.find(([group]) => group === item.dataset.group);
    item.hidden = Boolean(property) && !members.some(([name]) => name === property);
    if (item.tagName === "TH") item.colSpan = property ? 1 : members.length;
  }
}

function showRows(cells) {
  const keys = new Set(cells.map(cell => cell.key));
  for (const row of all("tbody tr")) row.hidden = !keys.has(row.dataset.architecture);
  one("#matrix").hidden = !keys.size;
  one("#no-rows").hidden = keys.size > 0;
}

function showErrors(cells) {
  const svg = tag => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const dot = (key, [at, status, error]) => {
    const circle = svg("circle"), title = svg("title");
    const attributes = {cx: `${at}%`, cy: `${DATA.models[key].height}%`, r: 3, class: status};
    for (const [name, value] of Object.entries(attributes)) circle.setAttribute(name, value);
    title.textContent = `${key}: ${error}`;
    circle.append(title);
    return circle;
  };
  for (const check of all(".check[data-property]")) {
    const own = cells.filter(cell => cell.name === check.dataset.property);
    check.querySelector("g").replaceChildren(...own.flatMap(cell => cell.errors.map(error => dot(cell.key, error))));
  }
}

/** Remarks are about a whole architecture, so they go when only some of its cells are asked for. */
function showGaps(keys, cells, someCellsOnly) {
  const byReason = new Map();
  for (const cell of cells.filter(cell => cell.gap)) {
    if (!byReason.has(cell.gap)) byReason.set(cell.gap, {names: new Set(), keys: new Set()});
    byReason.get(cell.gap).names.add(cell.name);
    byReason.get(cell.gap).keys.add(cell.key);
  }
  const items = [...byReason].sort(([, a], [, b]) => b.keys.size - a.keys.size).map(([reason, where]) =>
    element("li", {}, folded(`${reason} (${counted(where.keys.size, "architecture")})`,
      element("p", {}, [...where.names].join(", ")), element("p", {className: "quiet"}, [...where.keys].join(", ")))));
  const remarks = someCellsOnly ? [] : keys.flatMap(key => DATA.models[key].remarks);
  if (remarks.length) items.push(element("li", {}, folded(counted(remarks.length, "remark"), ...remarks.map(text => element("p", {}, text)))));
  one("#gaps ul").replaceChildren(...items.length ? items : [element("li", {}, "Nothing to list.")]);
}

function scrollToTarget() {
  const {bug, section} = current();
  const target = all(".cause").find(item => item.dataset.id === bug) ?? document.getElementById(section)
    ?? one(".chosen") ?? one("#model:not([hidden])");
  target?.scrollIntoView({block: target.matches(".chosen") ? "center" : "start"});
}

function go(state, replace = false) {
  history[replace ? "replaceState" : "pushState"](null, "", address(state));
  show();
}

async function useScript(button) {
  const item = button.closest(".cause"), script = item.querySelector("pre"), said = item.querySelector("[role=status]");
  if (button.dataset.action === "download") {
    const href = URL.createObjectURL(new Blob([script.textContent], {type: "text/x-python"}));
    return element("a", {href, download: `${item.dataset.id.replace(/\W/g, "_")}.py`}).click();
  }
  try {
    await navigator.clipboard.writeText(script.textContent);
    said.textContent = "Copied.";
  } catch {  // Pages served over plain HTTP have no clipboard.
    getSelection().selectAllChildren(script);
    said.textContent = "Selected: press Ctrl+C or ⌘C.";
  }
}

let typing = false;  // A word typed is one step for the Back button, not one for each letter.
form.addEventListener("input", event => {
  const isText = event.target.name === "architecture";
  go(filters(), typing && isText);
  typing = isText;
});
form.addEventListener("submit", event => event.preventDefault());
form.addEventListener("focusout", () => { typing = false; });
one("#clear").addEventListener("click", () => go({}));
one("#more").addEventListener("click", () => go({...filters(), all: "1"}, true));
one("tbody").addEventListener("click", ({target}) => {
  if (target.matches("td")) location.hash = address({architecture: target.parentElement.dataset.architecture, at: target.dataset.property});
});
for (const button of all("[data-action]")) button.addEventListener("click", () => useScript(button));
addEventListener("hashchange", () => { typing = false; show(); scrollToTarget(); });
addEventListener("pageshow", show);
if (DATA.causes[0]?.state === "new" && !location.hash) one(".cause").open = true;
show();
scrollToTarget();
