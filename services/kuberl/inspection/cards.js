// Every piece of text goes in as a text node, so nothing that a model wrote can become markup.
const byId = (id) => document.getElementById(id);
const episodes = JSON.parse(byId("episodes").textContent);
const images = JSON.parse(byId("images").textContent);
const figure = (value) => (value === null ? "none" : String(Number(value.toPrecision(3))));

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function picture(hash) {
  const title = `media/${hash}`;
  return images[hash] ? Object.assign(element("img", ""), { src: images[hash], alt: title, title }) : element("div", "hint", title);
}

const nodesOf = (span) => [...(span.media ?? []).map(picture), element(span.sampled ? "mark" : "span", "", span.text)];

function card(episode, skip) {
  const advantage = episode.advantage === null ? "" : `, advantage ${figure(episode.advantage)}`;
  const scores = Object.entries(episode.scores).map(([name, value]) => `${name} ${figure(value)}`);
  const turns = episode.turns > 1 ? `${episode.turns} turns` : "";
  const facts = [episode.outcome, `ending ${episode.ending}`, turns, `${episode.sampled_tokens} tokens`, ...scores];
  const texts = episode.sequences.map((spans, index) =>
    element("pre", "", ...spans.slice(index ? 0 : skip).flatMap(nodesOf)),
  );
  return element(
    "article",
    episode.advantage > 0 ? "better" : episode.advantage < 0 ? "worse" : "",
    element("b", "", `Reward ${figure(episode.reward)}${advantage}`),
    element("div", "hint", [...facts, episode.details].filter(Boolean).join(" · ")),
    ...(episode.error ? [element("pre", "error", episode.error)] : []),
    ...texts,
  );
}

// Shows the episodes' prompt once if they all have the same, and returns how many spans that takes from each.
function showPrompt(members) {
  const openings = members.map((episode) => episode.sequences[0][0]);
  const shared = openings.every((span) => span && !span.sampled && span.text === openings[0].text && `${span.media}` === `${openings[0].media}`);
  byId("prompt").hidden = !shared;
  byId("prompt").replaceChildren(...(shared ? nodesOf(openings[0]) : []));
  return shared ? 1 : 0;
}
