// The members: a column for each service, in the order that a prompt meets them.

const ROLES = ["gateway", "preprocessor", "prefill", "decode", "postprocessor"];

function drawMembers(members) {
  const several = new Set(members.map((member) => member.model).filter(Boolean)).size > 1;
  redraw(byId("members"), ROLES.map((role) => {
    const some = members.filter((member) => member.role === role);
    return element("div", role, element("h3", "", `${role} · ${some.length}`), ...some.map((member) => memberCard(member, several)));
  }));
}

function memberCard(member, named) {
  const load = [
    member.slots ? `${member.requests} of ${counted(member.slots, "slot")}` : counted(member.requests, "request"),
    member.queued_tokens && `${counted(member.queued_tokens, "token")} queued`,
  ];
  const card = element("div", "member",
    element("code", "", member.id),
    member.state !== "ready" && element("small", "error", ` ${member.state}`),
    named && member.model && element("p", "note", member.model),
    member.problem && element("p", "error", member.problem),
    element("p", "load", load.filter(Boolean).join(", ")));
  card.title = `${member.host}, pid ${member.pid}`;
  if (member.blocks_total) {
    const held = member.blocks_held / member.blocks_total, cached = member.blocks_cached / member.blocks_total;
    card.append(
      element("div", "bar", piece("held", held), piece("cached", cached)),
      element("p", "note", `KV ${Math.ceil(100 * held)}% held, ${Math.ceil(100 * cached)}% cached`));
  }
  return card;
}
