// The KV cache: where the workers' tokens came from, summed since each started.

const TIERS = { pool: "its own pool", host: "host memory", disk: "disk", peer: "another worker's cache", prefill: "prefill" };
const REASONS = { miss: "in no cache", short: "too few to send", quicker: "quicker than a fetch", failed: "a fetch failed", logprobs: "logprobs wanted" };

function drawCache(members) {
  const tokens = (count) => counted(count, "token");
  redraw(byId("cache"), [
    tally("Taken from", members, "hit_tokens", TIERS, tokens),
    tally("Moved from", members, "fetched_bytes", TIERS, (bytes) => `${rounded(bytes / 2 ** 20)} MiB`),
    tally("Computed, because", members, "computed_tokens", REASONS, tokens),
  ]);
}

function tally(title, members, field, labels, spell) {
  const sums = Object.keys(labels).map((name) => [name, members.reduce((sum, member) => sum + (member[field]?.[name] ?? 0), 0)]);
  const most = Math.max(...sums.map(([, sum]) => sum));
  const rows = sums.filter(([, sum]) => sum).map(([name, sum]) =>
    element("div", "tally", labels[name], element("div", "bar", piece("transfer", sum / most)), element("span", "", spell(sum))));
  return element("div", field, element("h3", "", title), ...rows, !most && element("p", "note", "nothing yet"));
}
