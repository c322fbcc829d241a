const stepOf = (episode) => (episode.evaluation ? `evaluation at ${episode.step}` : String(episode.step));
const ofStep = () => episodes.filter((episode) => stepOf(episode) === byId("steps").value);
const membersOf = (id) => ofStep().filter((episode) => episode.group_id === id);
const rewardsOf = (id) => membersOf(id).map((episode) => episode.reward).filter((reward) => reward !== null);

function showGroup() {
  const members = membersOf(byId("groups").value).sort((a, b) => (b.reward ?? -1e300) - (a.reward ?? -1e300));
  const skip = showPrompt(members);
  byId("group").replaceChildren(...members.map((episode) => card(episode, skip)));
}

function showStep() {
  const ids = [...new Set(ofStep().map((episode) => episode.group_id))];
  const range = (rewards) => (rewards.length ? `: ${figure(Math.min(...rewards))} to ${figure(Math.max(...rewards))}` : "");
  byId("groups").replaceChildren(...ids.map((id) => new Option(id + range(rewardsOf(id)), id)));
  // A group whose rewards differ is one that taught something.
  byId("groups").value = ids.find((id) => new Set(rewardsOf(id)).size > 1) ?? ids[0];
  showGroup();
}

const steps = [...new Set(episodes.map(stepOf))];
byId("steps").replaceChildren(...steps.map((step) => new Option(step)));
byId("steps").value = stepOf(episodes.findLast((episode) => !episode.evaluation) ?? episodes.at(-1));
byId("steps").onchange = showStep;
byId("groups").onchange = showGroup;
showStep();
