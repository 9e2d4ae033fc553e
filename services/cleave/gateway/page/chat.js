// The chat box: a client of /v1/chat/completions like any other.

let conversation = [];
let asking = null; // aborts the reply that is coming

async function ask(question) {
  const history = conversation, turn = { role: "user", content: question };
  const reasoning = element("p", "reasoning"), answer = element("p", "answer"), note = element("p", "note", "…");
  const summary = element("summary", "", "Reasoning"), details = element("details", "", summary, reasoning);
  details.open = details.hidden = true;
  byId("turns").append(element("div", "turn user", question), element("div", "turn assistant", details, answer, note));
  byId("scroller").scrollTop = 0;

  const body = { model: byId("asked").value, messages: [...history, turn], stream: true, stream_options: { include_usage: true } };
  if (byId("budget").value) body.reasoning_max_tokens = byId("budget").valueAsNumber;
  if (byId("limit").value) body.max_tokens = byId("limit").valueAsNumber;
  setAsking(new AbortController());
  try {
    const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal: asking.signal });
    choose(response.headers.get("x-request-id"));
    for await (const event of events(response)) {
      const delta = event.choices[0]?.delta ?? {};
      if (delta.reasoning_content) {
        details.hidden = false;
        extend(reasoning, delta.reasoning_content);
      }
      if (delta.content) extend(answer, delta.content);
      if (event.usage) {
        note.textContent = counted(event.usage.completion_tokens, "token");
        summary.textContent = `Reasoned for ${counted(event.usage.completion_tokens_details.reasoning_tokens, "token")}`;
      }
    }
  } catch (error) {
    note.textContent = error.name === "AbortError" ? "Stopped" : error.message;
    note.classList.toggle("error", error.name !== "AbortError");
  }
  if (answer.textContent) history.push(turn, { role: "assistant", content: answer.textContent });
  setAsking(null);
}

// One text node for a whole reply, since a node for each token makes a long one slow to lay out.
function extend(node, text) {
  if (node.firstChild) node.firstChild.appendData(text);
  else if (text.trim()) node.append(text.trimStart());
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

function setAsking(controller) {
  asking = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

function clearChat() {
  asking?.abort();
  conversation = [];
  byId("turns").replaceChildren();
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = byId("question").value;
  if (asking || !question.trim()) return;
  byId("question").value = "";
  ask(question);
});
byId("question").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask").requestSubmit();
});
byId("stop").addEventListener("click", () => asking?.abort());
byId("clear").addEventListener("click", clearChat);
