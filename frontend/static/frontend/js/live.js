// Keeps the page current. The socket only says which jobs changed; the page then fetches itself
// and is morphed in place, which leaves focus, typing, zoom and scroll alone.

const SOCKET_PATH = "/ws/v1/browser/";
const PAUSE_MS = 500; // at least, between two fetches
const REFRESH_MS = 10_000; // at most, so that ages move and silence shows
const SILENCE_MS = 25_000; // the server speaks more often than this
const RETRY_MS = [500, 1000, 2000, 4000];

const page = document.querySelector("#page[data-live]");
const reachable = { socket: true, pages: true };
let currentAt = new Date();
let wanted = false;
let fetching = false;

function report(part, works) {
  reachable[part] = works;
  const lost = !(reachable.socket && reachable.pages);
  document.documentElement.dataset.connection = lost ? "lost" : "live";
  document.querySelector("#offline").hidden = !lost;
  document.querySelector("#offline time").textContent = currentAt.toLocaleTimeString();
}

async function fetchPage() {
  const address = location.href;
  const response = await fetch(address, {
    headers: { "HX-Request": "true" },
    signal: AbortSignal.timeout(SILENCE_MS),
  });
  // Signed out, or no longer allowed here: the whole page says which.
  if (response.headers.has("HX-Refresh") || response.headers.has("HX-Retarget")) return location.reload();
  if (!response.ok) throw new Error(`status ${response.status}`);
  const text = await response.text();
  if (address !== location.href) return;
  await htmx.swap({ text, target: page, sourceElement: page, swap: "innerMorph" });
  currentAt = new Date();
}

async function refresh() {
  wanted = true;
  if (fetching || document.hidden) return;
  fetching = true;
  while (wanted) {
    wanted = false;
    const began = performance.now();
    await fetchPage().then(
      () => report("pages", true),
      () => report("pages", false),
    );
    // A slow server or browser is asked less often.
    const pause = Math.max(PAUSE_MS, performance.now() - began);
    await new Promise((resume) => setTimeout(resume, pause));
  }
  fetching = false;
}

function connect(failures = 0) {
  const socket = new WebSocket(location.origin.replace(/^http/, "ws") + SOCKET_PATH);
  let watchdog = setTimeout(retry, SILENCE_MS);

  function retry() {
    clearTimeout(watchdog);
    socket.onclose = socket.onmessage = null;
    socket.close();
    report("socket", false);
    setTimeout(connect, RETRY_MS[failures] ?? RETRY_MS.at(-1), failures + 1);
  }

  socket.onclose = retry;
  socket.onmessage = ({ data }) => {
    const { jobs } = JSON.parse(data);
    const job = Number(page.dataset.job);
    const concerned = job ? jobs.includes(job) || jobs.includes(null) : jobs.length > 0;
    if (concerned || !reachable.socket) refresh();
    failures = 0;
    report("socket", true);
    clearTimeout(watchdog);
    watchdog = setTimeout(retry, SILENCE_MS);
  };
}

if (page) {
  connect();
  setInterval(refresh, REFRESH_MS);
  for (const event of ["done", "address", "visibilitychange"]) {
    document.addEventListener(event, refresh);
  }
}
