// The API key, and the loop that keeps the page fresh.

const POLL_MS = 1000, PATIENCE_MS = 10000;

class Refused extends Error {}

// Paths are relative, so that the page also works behind a proxy that adds a prefix.
async function call(path, options) {
  const key = sessionStorage.getItem("key"), headers = { "Content-Type": "application/json" };
  // A header's value is bytes, and the gateway reads a key as UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const message = await response.json().then((body) => body.error.message).catch(() => `HTTP ${response.status}`);
  throw response.status === 401 ? new Refused(message) : new Error(message);
}

async function refresh() {
  const key = sessionStorage.getItem("key");
  let view, failure;
  try {
    view = await (await call("internal/overview", { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
  } catch (error) {
    failure = error;
  }
  if (key !== sessionStorage.getItem("key")) return;
  if (failure instanceof Refused) return lock(key ? failure.message : "");
  byId("cluster").classList.toggle("stale", !view);
  if (!view) return setStatus("No answer from the gateway");
  byId("login").hidden = true;
  byId("cluster").hidden = false;
  byId("forget").hidden = !key;
  // A server without --api-key never asks for a key.
  byId("enter").hidden = Boolean(key) || !view.has_admin;
  byId("whose").textContent = `the latest of ${view.admin ? "all callers" : view.caller} at this gateway`;
  drawModels(view.models);
  setStatus(view.ready ? "Ready" : "Not ready", view.ready);
  drawMembers(view.members);
  drawCache(view.members);
  drawPlots(view);
  drawRequests(view.requests);
}

function setStatus(text, good = false) {
  if (byId("status").textContent !== text) byId("status").textContent = text;
  byId("status").classList.toggle("good", good);
}

function lock(reason) {
  sessionStorage.removeItem("key");
  clearChat();
  chosen = null;
  byId("cluster").hidden = byId("forget").hidden = byId("enter").hidden = true;
  byId("login").hidden = false;
  drawModels([]);
  byId("refusal").textContent = reason;
  byId("key").focus();
  setStatus("Locked");
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  byId("key").value = "";
  refresh();
});
for (const id of ["forget", "enter"]) byId(id).addEventListener("click", () => lock(""));

for (;;) {
  if (!document.hidden && byId("login").hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
