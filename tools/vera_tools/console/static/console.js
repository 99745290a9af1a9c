// Updates the open page when the node changes. Every page also works without this script.
"use strict";

const RETRY_DELAY_MS = 1000;
const EXPIRY_CHECK_INTERVAL_MS = 2000;
const CARD_ID_PREFIX = "card-";
const DIGEST_PREFIX_LENGTH = 16;
const MAX_SHOWN_CARDS = 40;
// The user changes these attributes, so an update leaves them alone.
const USER_ATTRIBUTES = new Set(["open", "style", "aria-busy"]);

const getElement = (id) => document.getElementById(id);
const sleep = (delayMs) => new Promise((resolve) => setTimeout(resolve, delayMs));
// `node.id` would return a form's field that is named "id".
const getId = (node) => node.getAttribute?.("id") ?? null;
const listButtonLabels = (form) => [...form.querySelectorAll("button")].map((button) => button.textContent).join();

// Changes `node` in place to match `updated`. A node that stays keeps its focus, scroll position and input.
function updateNode(node, updated) {
  if (node.isEqualNode(updated)) return;
  // A vote form may be in a passkey ceremony, or show that ceremony's error.
  if (node.matches("form.ballot, form[data-passkey]") && listButtonLabels(node) === listButtonLabels(updated)) return;
  for (const name of new Set([...node.getAttributeNames(), ...updated.getAttributeNames()])) {
    const value = updated.getAttribute(name);
    if (USER_ATTRIBUTES.has(name) || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  updateChildren(node, updated);
}

// Elements are paired by id, or else by tag name in order. Text has no state, so it is replaced.
function updateChildren(parent, updatedParent) {
  const getKey = (element) => `${element.nodeName}#${getId(element) ?? ""}`;
  const unpaired = new Map();
  for (const child of [...parent.childNodes]) {
    if (child.nodeType !== Node.ELEMENT_NODE) child.remove();
    else if (unpaired.has(getKey(child))) unpaired.get(getKey(child)).push(child);
    else unpaired.set(getKey(child), [child]);
  }
  const pairs = [...updatedParent.childNodes].map((updated) => [unpaired.get(getKey(updated))?.shift(), updated]);
  for (const child of [...unpaired.values()].flat()) child.remove();
  let position = parent.firstChild;
  for (const [child, updated] of pairs) {
    if (child === position) position = position.nextSibling;
    else parent.insertBefore(child ?? updated, position);
    if (child) updateNode(child, updated);
  }
}

// Cards are only appended, and keep their height when decided, so the button under the pointer stays the same.
function mergeCards(list, updatedList) {
  const updatedCards = new Map([...updatedList.children].map((card) => [card.id, card]));
  for (const card of list.children) {
    const updatedCard = updatedCards.get(card.id);
    updatedCards.delete(card.id);
    if (!updatedCard) {
      card.classList.add("settled");
      card.querySelector(".ballot-slot").inert = true;
      continue;
    }
    if (updatedCard.matches(".settled") && !card.matches(".settled")) card.style.height = `${card.offsetHeight}px`;
    if (!updatedCard.matches(".settled")) card.style.height = "";
    updateNode(card, updatedCard);
  }
  list.append(...updatedCards.values());
}

// Runs `update`, then scrolls so that the item which the user is reading has not moved.
function keepScrollPosition(update) {
  const items = [...document.querySelectorAll("main :is(article, li)[id]")];
  const anchor = scrollY > 0 && items.find((item) => item.getBoundingClientRect().bottom > 0);
  const top = anchor && anchor.getBoundingClientRect().top;
  update();
  if (anchor?.isConnected && top < innerHeight) scrollBy(0, anchor.getBoundingClientRect().top - top);
}

// The server also renders the cards in `shown`, even if they no longer wait.
function buildRefreshUrl() {
  const url = new URL(location.href);
  const cards = [...document.querySelectorAll("[data-append-only] > *")];
  const prefixes = cards.map((card) => card.id.slice(CARD_ID_PREFIX.length).slice(0, DIGEST_PREFIX_LENGTH));
  if (prefixes.length > 0) url.searchParams.set("shown", prefixes.slice(-MAX_SHOWN_CARDS).join(" "));
  return url;
}

let latestRefresh = Promise.resolve();

// Refreshes run one at a time, so that an older page never replaces a newer one.
function refreshPage() {
  latestRefresh = latestRefresh.then(fetchAndUpdatePage, fetchAndUpdatePage);
  return latestRefresh;
}

// An expiry adds nothing to the log, so the server reports no change.
async function pollForExpiry() {
  while (true) {
    await sleep(EXPIRY_CHECK_INTERVAL_MS);
    const cards = [...document.querySelectorAll(".decision.waiting")];
    if (cards.some((card) => Number(card.dataset.expires) < Date.now())) await refreshPage().catch(() => {});
  }
}

async function fetchAndUpdatePage() {
  const response = await fetch(buildRefreshUrl());
  if (!response.ok) return;
  const updatedPage = new DOMParser().parseFromString(await response.text(), "text/html");
  document.title = updatedPage.title;
  keepScrollPosition(() => {
    for (const region of document.querySelectorAll("[data-live], [data-append-only]")) {
      const updatedRegion = updatedPage.getElementById(region.id);
      if (!updatedRegion) continue;
      if ("appendOnly" in region.dataset) mergeCards(region, updatedRegion);
      else updateNode(region, updatedRegion);
    }
  });
}

function showNotification(waitingCount) {
  if (window.Notification?.permission !== "granted") return;
  const body = `${waitingCount} waiting for your vote`;
  const notification = new Notification("vera: a new decision", { body, tag: "vera", icon: "icon.svg" });
  notification.onclick = () => window.focus();
}

async function pollForChanges() {
  let revision = "";
  let previousDigests = null;
  while (true) {
    try {
      const response = await fetch(`news?after=${revision}`);
      if (response.status === 401) {
        getElement("disconnected").hidden = false;
        return;
      }
      const { beat: newRevision, waiting: waitingDigests } = await response.json();
      if ("autoRefresh" in document.body.dataset) await refreshPage();
      const hasNewDigest = previousDigests && waitingDigests.some((digest) => !previousDigests.has(digest));
      revision = newRevision;
      previousDigests = new Set(waitingDigests);
      getElement("disconnected").hidden = true;
      // Chrome on Android has the permission, but its constructor throws.
      if (hasNewDigest) queueMicrotask(() => showNotification(waitingDigests.length));
    } catch {
      // Leaving the page also fails the request, so the banner appears only after the delay.
      await sleep(RETRY_DELAY_MS);
      getElement("disconnected").hidden = false;
    }
  }
}

function updateNotifyButton() {
  const button = getElement("notify");
  if (!button) return;
  button.hidden = window.Notification?.permission !== "default";
  button.onclick = () => Notification.requestPermission().then(updateNotifyButton);
}

function enableFileDrop(form) {
  form.addEventListener("submit", (event) => {
    const isTooLarge = form.elements.file.files[0].size > Number(form.dataset.maxBytes);
    const banner = getElement("upload-too-large");
    banner.hidden = !isTooLarge;
    if (!isTooLarge) return;
    event.preventDefault();
    banner.scrollIntoView({ block: "nearest" });
  });
  document.addEventListener("dragover", (event) => event.preventDefault());
  document.addEventListener("drop", (event) => {
    event.preventDefault();
    form.elements.file.files = event.dataTransfer.files;
    if (event.dataTransfer.files.length > 0) form.requestSubmit();
  });
}

// For `open_card.js`. Unlike a cookie, this is not sent to other ports.
function storeBasePath() {
  try {
    localStorage.setItem("basePath", new URL("./", location.href).pathname);
  } catch {
    // The user has disabled storage, so a notice's link shows its instruction instead.
  }
}

storeBasePath();
updateNotifyButton();
const uploadForm = getElement("upload");
if (uploadForm) enableFileDrop(uploadForm);
pollForChanges();
pollForExpiry();
