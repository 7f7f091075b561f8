// Keeps a page current. It fetches the page again, and changes only what differs, so nothing moves under the reader.
"use strict";

const POLL_MS = 2000, MAX_ROWS = 500, LOADING_AFTER_MS = 150, LATE_AFTER_MS = 10_000, GIVE_UP_MS = 120_000, MAX_PAUSE_MS = 15_000;
const root = document.documentElement;
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);

const served = new Map(); // each region as the server last sent it
let latest = 0, waiting = 0, tookMs = 0, loadedAt = 0;

async function fetchPage(url, rows) {
  const response = await fetch(url, { headers: { "x-refresh": "1", "x-rows": rows }, signal: AbortSignal.timeout(GIVE_UP_MS) });
  return { status: response.status, page: new DOMParser().parseFromString(await response.text(), "text/html") };
}

// New rows would push the reader's row off the page, so the list grows while somebody reads it.
async function fetchKeepingRows(url) {
  const row = readersPlace()?.map(([one]) => one.closest("[data-rows] > *")).find(Boolean);
  if (!row) return fetchPage(url, 0);
  const shown = row.parentElement.children.length, first = await fetchPage(url, shown);
  if (first.page.getElementById(row.id) || !first.page.querySelector("[rel=next]")) return first;
  const newRows = all("[data-rows] > *", first.page).findIndex((one) => byId(one.id));
  if (newRows === 0) return first; // it was not pushed off, but has gone
  return fetchPage(url, newRows < 0 ? MAX_ROWS : shown + newRows);
}

function showTrouble(message) {
  byId("trouble").textContent = message;
  byId("main").toggleAttribute("data-stale", Boolean(message));
}

// Fetch a page, and take over those of its regions that `selector` names. The newest request wins.
async function load(url, selector, isRefresh) {
  const ticket = ++latest, start = performance.now(), main = byId("main");
  const showLoading = setTimeout(() => {
    if (!isRefresh && ticket === latest) byId("loading").hidden = false;
  }, LOADING_AFTER_MS);
  const showLateness = setTimeout(() => {
    if (ticket === latest) showTrouble("The server is slow to answer");
  }, LATE_AFTER_MS);
  if (!isRefresh) main.ariaBusy = "true";
  waiting++;
  let trouble = "";
  try {
    const { status, page } = await (isRefresh ? fetchKeepingRows(url) : fetchPage(url, 0));
    if (ticket !== latest) return;
    if (status === 200 || page.getElementById("mistake")) show(page, selector, isRefresh);
    else if (status < 500 && page.getElementById("main")) showRefusal(page);
    else trouble = page.querySelector("main h1")?.textContent ?? `Error ${status}`;
  } catch (error) {
    trouble = error instanceof TypeError || error.name === "TimeoutError" ? "The server does not answer" : error.message;
  } finally {
    clearTimeout(showLoading);
    clearTimeout(showLateness);
    waiting--;
    tookMs = performance.now() - start;
  }
  if (ticket !== latest) return;
  showTrouble(trouble);
  byId("loading").hidden = true;
  loadedAt = performance.now();
  main.ariaBusy = null;
}

function show(page, selector, isRefresh) {
  const place = isRefresh && readersPlace();
  for (const fresh of all(`${selector}, #json`, page)) takeOver(fresh);
  document.title = page.title;
  if (place) returnTo(place);
  document.dispatchEvent(new Event("loaded"));
}

// What was deleted, or needs a sign-in, must leave the screen. Only a comment that is not saved stays.
function showRefusal(page) {
  const comment = byId("comment"), unsaved = comment && comment.value !== comment.defaultValue ? [comment.form] : [];
  byId("main").replaceChildren(...page.getElementById("main").childNodes, ...unsaved);
  byId("json")?.remove();
  document.title = page.title;
}

function takeOver(fresh) {
  const old = byId(fresh.id), html = fresh.outerHTML;
  if (!old || served.get(fresh.id) === html) return;
  served.set(fresh.id, html);
  if (old.dataset.shows === fresh.dataset.shows) morph(old, fresh);
  else old.replaceWith(fresh);
}

// Make `old` like `fresh`. Nodes that stay keep their focus, their scrolling and whether they are open.
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.matches(".readout, [data-copying]")) return;
  if (old.type === "date" && old.defaultValue !== fresh.defaultValue) old.value = fresh.defaultValue;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || old.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else if (name !== "tabindex" && name !== "data-read") old.removeAttribute(name);
  }
  const keyOf = (node) => `${node.nodeName} ${node.id || (node.nodeName === "OPTION" ? node.value : node.name)}`;
  const unused = Map.groupBy(old.childNodes, keyOf);
  const pairs = [...fresh.childNodes].map((node) => [unused.get(keyOf(node))?.shift(), node]);
  for (const node of [...unused.values()].flat()) node.remove();
  let next = old.firstChild;
  for (const [kept, node] of pairs) {
    if (kept) morph(kept, node);
    if (kept && kept === next) next = next.nextSibling;
    else if (kept?.contains(document.activeElement)) {
      // Moving it would lose the focus, so what stands before it moves instead.
      const after = kept.nextSibling;
      while (next !== kept) {
        const skipped = next;
        next = next.nextSibling;
        old.insertBefore(skipped, after);
      }
      next = kept.nextSibling;
    } else old.insertBefore(kept ?? node, next);
  }
}

// What the reader is at, and how high it stands. Somebody who is at the top of a list wants to see what comes in.
function readersPlace() {
  const isInView = (one) => one.getBoundingClientRect().bottom > 0 && one.getBoundingClientRect().top < innerHeight;
  const inUse = all("[data-region] :focus, [data-rows] > [open]").filter(isInView);
  const whole = scrollY ? all("[data-region] [id]").filter((one) => one.getBoundingClientRect().top >= 0 && isInView(one)) : [];
  const found = [...inUse, ...whole.slice(0, 5)].map((one) => [one, one.getBoundingClientRect().top]);
  return found.length ? found : null;
}

function returnTo(place) {
  const [one, top] = place.find(([one]) => one.isConnected) ?? [];
  if (!one) return;
  const wanted = scrollY + one.getBoundingClientRect().top - top;
  if (wanted + innerHeight > root.scrollHeight) document.body.style.minHeight = `${wanted + innerHeight}px`;
  scrollTo(scrollX, wanted);
}

// A page that takes long to make is fetched less often.
async function poll() {
  const isSelecting = !getSelection().isCollapsed && !document.activeElement.matches("input, textarea");
  const isPaused = isSelecting && performance.now() - loadedAt < MAX_PAUSE_MS;
  const isDue = document.querySelector("[data-live]") || byId("trouble").textContent;
  if (isDue && !document.hidden && !waiting && !isPaused) await load(location.href, "[data-region]", true);
  const isBehind = document.querySelector("[data-live=now]") && !byId("trouble").textContent;
  setTimeout(poll, isBehind ? 100 : Math.max(POLL_MS, Math.min(5 * tookMs, 30_000)));
}

document.addEventListener("DOMContentLoaded", () => {
  all("[data-region]").forEach((one) => served.set(one.id, one.outerHTML));
  setTimeout(poll, document.querySelector("[data-live=now]") ? 0 : POLL_MS);
});
