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
  const facts = [episode.outcome, `ending ${episode.ending}`, `${episode.sampled_tokens} tokens`, ...scores];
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

const ofStep = () => episodes.filter((episode) => episode.step === Number(byId("steps").value));
const membersOf = (id) => ofStep().filter((episode) => episode.group_id === id);
const rewardsOf = (id) => membersOf(id).map((episode) => episode.reward).filter((reward) => reward !== null);

function showGroup() {
  const members = membersOf(byId("groups").value).sort((a, b) => (b.reward ?? -1e300) - (a.reward ?? -1e300));
  const openings = members.map((episode) => episode.sequences[0][0]);
  const shared = openings.every((span) => span && !span.sampled && span.text === openings[0].text && `${span.media}` === `${openings[0].media}`);
  byId("prompt").hidden = !shared;
  byId("prompt").replaceChildren(...(shared ? nodesOf(openings[0]) : []));
  byId("group").replaceChildren(...members.map((episode) => card(episode, shared ? 1 : 0)));
}

function showStep() {
  const ids = [...new Set(ofStep().map((episode) => episode.group_id))];
  const range = (rewards) => (rewards.length ? `: ${figure(Math.min(...rewards))} to ${figure(Math.max(...rewards))}` : "");
  byId("groups").replaceChildren(...ids.map((id) => new Option(id + range(rewardsOf(id)), id)));
  // A group whose rewards differ is one that taught something.
  byId("groups").value = ids.find((id) => new Set(rewardsOf(id)).size > 1) ?? ids[0];
  showGroup();
}

const steps = [...new Set(episodes.map((episode) => episode.step))];
byId("steps").replaceChildren(...steps.map((step) => new Option(step)));
byId("steps").value = steps.at(-1);
byId("steps").onchange = showStep;
byId("groups").onchange = showGroup;
showStep();
