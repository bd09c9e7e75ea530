#include "worker/report_page.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "common/job.h"
#include "common/text.h"

namespace temper {
namespace {

constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --faint: #8883; --dim: color-mix(in srgb, CanvasText 65%, Canvas) }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem;
       overflow-wrap: anywhere }
h1 { margin: 0 } h2 { font-size: 1.05rem; margin: 0 0 .3rem }
small, dt, th, header p { color: var(--dim); font-weight: normal }
header p { margin: .2rem 0 }
.problem { border-left: 4px solid #d1495b; padding: .4rem .8rem; background: var(--faint) }
dl { display: flex; flex-wrap: wrap; gap: .8rem 2.2rem; margin: 1.5rem 0 }
dt { font-size: .85rem } dd { margin: 0; font-size: 1.35rem }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr));
       gap: 1.8rem 2.5rem; margin-bottom: 1.8rem }
figure { margin: 0 } figcaption span { font-size: .85rem; margin-right: .8rem }
figcaption span::before { content: "\25A0\A0"; color: var(--line) }
.c0 { --line: #2f7ed8 } .c1 { --line: #e8830c } .c2 { --line: #2a9d6f }
svg text { font-size: 12px; fill: var(--dim) } .grid { stroke: var(--faint) }
polyline { fill: none; stroke: var(--line); stroke-width: 1.6; stroke-linejoin: round }
circle { fill: var(--line) }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .5rem .15rem 0; border-bottom: 1px solid var(--faint) }
th { text-align: left } td { text-align: right } td.bar { width: 45% }
.bar div { height: .7rem; background: #2f7ed8 }
pre { white-space: pre-wrap } ul { padding-left: 1.2rem }
</style>
)";

// Every text that a job or its data can choose enters the page here.
std::string Text(std::string_view tag, std::string_view text, std::string_view attributes = "") {
  return absl::StrCat("<", tag, attributes, ">", EscapeHtml(text), "</", tag, ">");
}

std::string Section(std::string_view title, std::string_view html) {
  return absl::StrCat("<section>", Text("h2", title), html, "</section>\n");
}

std::string Percent(double share) { return absl::StrFormat("%.1f%%", 100 * share); }

struct Row {
  std::string name;
  int64_t value;
};

std::string Table(const std::vector<Row>& rows, std::string (*format)(int64_t), bool bars) {
  int64_t largest = 1;
  for (const Row& row : rows) largest = std::max(largest, row.value);
  std::string html = "<table>";
  for (const Row& row : rows) {
    absl::StrAppend(&html, "<tr>", Text("th", row.name), Text("td", format(row.value)));
    if (bars) {
      absl::StrAppendFormat(&html, R"(<td class="bar"><div style="width:%.1f%%"></div></td>)",
                            100.0 * row.value / largest);
    }
    html += "</tr>";
  }
  return html + "</table>";
}

std::string_view Ending(const v1::TaskReport& outcome) {
  if (outcome.has_failure()) return "Failed";
  if (!outcome.has_finished()) return "Stopped";
  if (outcome.finished().paused()) return "Paused";
  return outcome.finished().stopped_early() ? "Stopped early" : "Finished";
}

std::string Header(const v1::Task& task, const v1::TaskReport& outcome, int step) {
  const v1::RankEvent::Started& started = outcome.started();
  std::string state = absl::StrCat(Ending(outcome), " after step ", FormatCount(step));
  if (outcome.has_started()) absl::StrAppend(&state, " of ", FormatCount(started.steps()));
  if (const int exported = outcome.finished().exported_step(); exported > 0 && exported != step) {
    absl::StrAppend(&state, "; exported step ", FormatCount(exported));
  }
  absl::StrAppend(&state, " · ", task.job_id(), ", attempt ", task.train().attempt(), " · ",
                  absl::FormatTime("%Y-%m-%d %H:%M UTC", absl::Now(), absl::UTCTimeZone()));
  int ranks = 0;
  for (const v1::Attempt::Host& host : task.train().hosts()) ranks += host.devices_size();
  std::string what = absl::StrCat(task.spec().model().source(), " · ", Plural(ranks, "rank"));
  if (outcome.has_started()) absl::StrAppend(&what, " on ", started.device_name());
  if (started.has_transport()) absl::StrAppend(&what, " over ", started.transport().name());
  std::string html = absl::StrCat(Text("p", state), Text("p", what));
  if (outcome.has_failure())
    html += Text("div", outcome.failure().message(), R"( class="problem")");
  return html;
}

std::string Figures(const StepHistory& steps, const GpuHistory& gpus) {
  std::string html;
  auto add = [&](std::string_view name, std::string_view value) {
    absl::StrAppend(&html, "<div>", Text("dt", name), Text("dd", value), "</div>");
  };
  if (steps.seconds <= 0) return html;
  add("Last loss", absl::StrFormat("%.4f", steps.last.loss()));
  if (steps.last_eval_loss) add("Evaluation loss", absl::StrFormat("%.4f", *steps.last_eval_loss));
  add("Tokens", FormatCount(steps.tokens));
  add("Time in steps", FormatSeconds(steps.seconds));
  add("Tokens a second", FormatCount(std::llround(steps.tokens / steps.seconds)));
  add("Fill", Percent(steps.fill.Mean().value_or(0)));
  if (steps.last.has_mfu()) add("MFU", Percent(steps.seconds_at_peak / steps.seconds));
  if (const auto mean = gpus.sm_active.Mean()) add("SM activity", Percent(*mean / 100));
  if (const auto mean = gpus.busy.Mean()) add("nvidia-smi's utilisation", Percent(*mean / 100));
  return absl::StrCat("<dl>", html, "</dl>\n");
}

std::string Charts(const v1::Task& task, const StepHistory& steps, const GpuHistory& gpus) {
  std::string activity = Draw({"GPU activity, %",
                               "seconds since this attempt's first step, on rank 0's host",
                               {{"SMs active", &gpus.sm_active},
                                {"nvidia-smi's utilisation", &gpus.busy},
                                {"tensor cores active", &gpus.tensor_active}},
                               0,
                               100});
  if (gpus.sm_active.points().empty()) {
    const char* reason = task.spec().resources().device() == v1::DEVICE_CPU ? "the job ran on CPUs"
                         : activity.empty() ? "the attempt ended before a sample was taken"
                                            : "the GPUs' GPM counters could not be read";
    const std::string note = Text("p", absl::StrCat("SM activity was not measured: ", reason, "."));
    activity = activity.empty() ? Section("GPU activity", note)
                                : absl::StrCat("<div>", activity, note, "</div>");
  }
  return absl::StrCat(
      Draw({"Loss", "step", {{"training", &steps.loss}, {"evaluation", &steps.eval_loss}}}),
      Draw({"Throughput", "step", {{"real tokens a second", &steps.tokens_per_second}}, 0}),
      Draw({"Gradient norm", "step", {{"before clipping", &steps.grad_norm}}, 0}),
      Draw({"Learning rate", "step", {{"as scheduled", &steps.learning_rate}}, 0}), activity);
}

std::string Memory(const v1::MemoryPlan& plan) {
  std::vector<Row> pools;
  for (const auto& [name, bytes] : plan.pools()) {
    if (bytes > 0) pools.push_back({absl::StrReplaceAll(name, {{"_", " "}}), bytes});
  }
  if (pools.empty()) return "";
  std::ranges::sort(pools, [](const Row& a, const Row& b) {
    return std::tie(b.value, a.name) < std::tie(a.value, b.name);
  });
  std::string total = FormatBytes(plan.total_bytes()) + " in all";
  if (plan.limit_bytes() > 0) absl::StrAppend(&total, ", of ", FormatBytes(plan.limit_bytes()));
  total += plan.recomputed_layers().empty() ? ". Nothing is recomputed."
                                            : ". Some activations are recomputed.";
  return Section("Memory of rank 0", Table(pools, FormatBytes, true) + Text("p", total));
}

std::string Data(std::string_view title, const v1::PreparedData& data) {
  const v1::DataSummary& summary = data.summary();
  std::string html = Table({{"rows read", summary.rows_read()},
                            {"rows kept", summary.rows_kept()},
                            {"rows dropped", summary.rows_dropped()},
                            {"rows held out", summary.rows_held_out()},
                            {"tokens", summary.tokens()},
                            {"supervised tokens", summary.supervised_tokens()}},
                           FormatCount, false);
  html += "<ul>";
  for (const std::string& source : data.sources()) html += Text("li", source);
  for (const v1::DataSummary::RowNote& note : summary.notes()) {
    absl::StrAppend(&html, "<li>", Text("b", note.reason()), ": ", Plural(note.rows(), "row"),
                    note.dropped() ? " dropped" : "");
    for (const std::string& example : note.examples()) html += "<br>" + Text("small", example);
    html += "</li>";
  }
  return Section(title, html + "</ul>");
}

std::string Inputs(const v1::PreparedInputs& inputs) {
  std::vector<Row> lengths;
  for (const v1::DataSummary::LengthBucket& bucket : inputs.train().summary().lengths()) {
    lengths.push_back({"up to " + Plural(bucket.max_tokens(), "token"), bucket.examples()});
  }
  std::string html = Data("Training data", inputs.train()) +
                     Section("Examples by length", Table(lengths, FormatCount, true));
  if (inputs.has_eval()) html += Data("Evaluation data", inputs.eval());
  std::string warnings;
  for (const std::string& warning : inputs.warnings()) warnings += Text("li", warning);
  if (!warnings.empty()) html += Section("Warnings", absl::StrCat("<ul>", warnings, "</ul>"));
  return html;
}

}  // namespace

void StepHistory::Add(const v1::StepMetrics& step) {
  if (step.has_eval_loss()) {
    eval_loss.Add(step.step(), step.eval_loss());
    last_eval_loss = step.eval_loss();
  }
  if (step.step() == 0) return;  // Only the evaluation before training.
  loss.Add(step.step(), step.loss());
  tokens_per_second.Add(step.step(), step.tokens_per_second());
  grad_norm.Add(step.step(), step.grad_norm());
  learning_rate.Add(step.step(), step.learning_rate());
  fill.Add(step.step(), step.fill());
  last = step;
  tokens += step.tokens();
  seconds += step.seconds();
  seconds_at_peak += step.mfu() * step.seconds();
}

std::string RenderReport(const v1::Task& task, const v1::TaskReport& outcome,
                         const StepHistory& steps, const GpuHistory& gpus) {
  const std::string& name = task.spec().name().empty() ? task.job_id() : task.spec().name();
  return absl::StrCat(kHead, Text("title", name), "</head><body>\n<header>", Text("h1", name),
                      Header(task, outcome, steps.last.step()), "</header>\n", Figures(steps, gpus),
                      "<main>", Charts(task, steps, gpus), Memory(outcome.started().memory()),
                      Inputs(task.train().inputs()), "</main>\n<details>",
                      Text("summary", "The job as it ran"), Text("pre", ToJson(task.spec(), true)),
                      "</details></body></html>\n");
}

}  // namespace temper
