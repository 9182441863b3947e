// Keeps a page current while its <main> has data-live. Without scripts, reloading does the same.
const PAUSE_MS = 2000;
const CONTROLS = "a, button";
let shown = document.body.innerHTML;

function replaceBody(body) {
  const focused = document.activeElement;
  const target = (control) => control.href ?? control.form?.action;
  document.body.replaceWith(body);
  if (focused.matches(CONTROLS)) {
    const same = [...body.querySelectorAll(CONTROLS)].find((one) => target(one) === target(focused));
    same?.focus({ preventScroll: true });
  }
}

async function update() {
  const response = await fetch(location.href);
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (page.body.innerHTML !== shown) {
    shown = page.body.innerHTML;
    document.title = page.title;
    replaceBody(page.body);
  }
}

async function follow() {
  while (document.querySelector("main[data-live]")) {
    await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    if (document.hidden) continue;
    const failed = await update().then(() => false, () => true);
    document.getElementById("stale").hidden = !failed;
  }
}

follow();
