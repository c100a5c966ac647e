// Which view is shown, where dropped files go, and the loop that keeps the figures fresh.

let currentView = new AbortController();

function showView() {
  currentView.abort();
  currentView = new AbortController();
  const route = location.hash.slice(1).split("/");
  const detail = Object.hasOwn(TABS, route[2]);
  $("change-key").hidden = !storedKey();
  $("health").hidden = $("stale").hidden = isLocked();
  $("overview").hidden = isLocked() || detail;
  $("detail").replaceChildren();
  if (detail && !isLocked()) showDetail(route, currentView.signal);
}

addEventListener("hashchange", showView);
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type !== "drop" || isLocked()) return;
    const { files, items } = event.dataTransfer;
    const hasFolder = [...items].some((item) => item.webkitGetAsEntry()?.isDirectory);
    if ($("picture") && !hasFolder && ![...files].some((file) => isModel(file.name))) {
      $("picture").files = files;
      $("picture").dispatchEvent(new Event("change"));
    } else {
      location.hash = "";
      upload(droppedFiles(event.dataTransfer));
    }
  });
}

resumeUploads();
await refresh();
if (!isLocked()) showView();
for (;;) {
  await pause(1000);
  if (!isLocked() && !document.hidden) await refresh();
}
