const boxes = [...byId("runs").querySelectorAll("input")];

function showRow() {
  const members = episodes.filter((episode) => episode.problem === byId("rows").value && boxes[episode.run].checked);
  const skip = members.length ? showPrompt(members) : 0;
  byId("group").replaceChildren(
    ...members.map((episode) => {
      const made = card(episode, skip);
      const label = boxes[episode.run].parentElement;
      made.style.borderTopColor = label.querySelector("i").style.backgroundColor;
      made.prepend(element("div", "run", `${label.textContent.trim()}, step ${episode.step}`));
      return made;
    }),
  );
}

for (const box of boxes) {
  box.onchange = () => {
    for (const line of document.querySelectorAll(`[data-series="${box.value}"]`)) line.style.display = box.checked ? "" : "none";
    if (episodes.length) showRow();
  };
}

if (episodes.length) {
  byId("rows").replaceChildren(...[...new Set(episodes.map((episode) => episode.problem))].map((name) => new Option(name, name)));
  byId("rows").onchange = showRow;
  showRow();
}
