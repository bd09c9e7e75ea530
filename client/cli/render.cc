#include "client/cli/render.h"

#include <cmath>
#include <map>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"
#include "common/job.h"
#include "common/text.h"

namespace temper {
namespace {

constexpr int kHistogramWidth = 40;
constexpr int kProfileRows = 15;
// A kernel's name spells out its template arguments.
constexpr size_t kLongestProfileName = 70;

std::string Percent(double ratio) { return absl::StrFormat("%.1f%%", 100 * ratio); }

std::string When(const google::protobuf::Timestamp& time) {
  return absl::FormatTime("%Y-%m-%d %H:%M:%S", absl::FromUnixSeconds(time.seconds()),
                          absl::LocalTimeZone());
}

// Lines of text in aligned columns.
class Table {
 public:
  void Add(std::vector<std::string> cells) {
    widths_.resize(std::max(widths_.size(), cells.size()));
    for (size_t i = 0; i + 1 < cells.size(); ++i) {
      widths_[i] = std::max(widths_[i], cells[i].size());
    }
    rows_.push_back(std::move(cells));
  }

  std::string Text() const {
    std::string text;
    for (const std::vector<std::string>& cells : rows_) {
      std::string line;
      for (size_t i = 0; i < cells.size(); ++i) {
        absl::StrAppendFormat(&line, "%-*s  ", widths_[i], cells[i]);
      }
      absl::StrAppend(&text, absl::StripTrailingAsciiWhitespace(Printable(line)), "\n");
    }
    return text;
  }

 private:
  std::vector<std::vector<std::string>> rows_;
  std::vector<size_t> widths_;
};

void AddNotes(const google::protobuf::RepeatedPtrField<v1::DataSummary::RowNote>& notes,
              Table& table) {
  for (const v1::DataSummary::RowNote& note : notes) {
    table.Add({"", absl::StrCat(note.reason(), ": ", Plural(note.rows(), "row"),
                                note.dropped() ? " dropped" : " kept")});
    for (const std::string& example : note.examples()) table.Add({"", "  " + example});
  }
}

void AddLengths(const v1::JobPlan& plan, Table& table) {
  int64_t most = 1;
  for (const auto& bucket : plan.lengths()) most = std::max(most, bucket.examples());
  std::string heading = "Lengths";
  for (const auto& bucket : plan.lengths()) {
    const std::string bar((bucket.examples() * kHistogramWidth + most - 1) / most, '#');
    table.Add({std::exchange(heading, ""),
               absl::StrFormat("up to %7s %9s  %s", FormatCount(bucket.max_tokens()),
                               FormatCount(bucket.examples()), bar)});
  }
}

void AddMemory(const v1::MemoryPlan& memory, Table& table) {
  std::string total = FormatBytes(memory.total_bytes()) + " a rank";
  if (memory.limit_bytes() > 0) absl::StrAppend(&total, ", of ", FormatBytes(memory.limit_bytes()));
  if (memory.shard_group() > 1) {
    absl::StrAppend(&total, "; each ", memory.shard_group(), " ranks share one copy of the state");
  }
  table.Add({"Memory", total});
  std::vector<std::pair<std::string, int64_t>> pools(memory.pools().begin(), memory.pools().end());
  std::ranges::sort(pools, {},
                    [](const auto& pool) { return std::pair(-pool.second, pool.first); });
  for (const auto& [pool, bytes] : pools) {
    table.Add({"", absl::StrFormat("  %-17s %10s", pool, FormatBytes(bytes))});
  }
  const std::map<std::string, int> recomputed(memory.recomputed_layers().begin(),
                                              memory.recomputed_layers().end());
  std::string heading = "Recomputed";
  for (const auto& [what, layers] : recomputed) {
    table.Add({std::exchange(heading, ""), what + " in " + Plural(layers, "layer")});
  }
}

void AddRehearsal(const v1::Rehearsal& rehearsal, Table& table) {
  table.Add({"Rehearsal", absl::StrCat("one rank of ", rehearsal.ranks(), " on ",
                                       rehearsal.device_name(), "; the network is left out")});
  table.Add({"", absl::StrCat(FormatCount(std::llround(rehearsal.tokens_per_second())),
                              " tokens/s a rank over ", Plural(rehearsal.timed_steps(), "step"),
                              rehearsal.has_mfu() ? ", MFU " + Percent(rehearsal.mfu()) : "")});
  table.Add(
      {"", absl::StrCat("peak memory ", FormatBytes(rehearsal.peak_memory_bytes()), " measured, ",
                        FormatBytes(rehearsal.memory().total_bytes()), " planned")});
}

std::string Milliseconds(double seconds) { return absl::StrFormat("%10.2f", 1000 * seconds); }

// The longest entries, and the rest as one.
std::string ProfileTable(const char* heading,
                         const google::protobuf::RepeatedPtrField<v1::Profile::Entry>& entries) {
  if (entries.empty()) return "";
  std::vector<v1::Profile::Entry> rows;
  for (const v1::Profile::Entry& entry : entries) {
    if (std::ssize(rows) <= kProfileRows) {
      rows.push_back(entry);
      continue;
    }
    v1::Profile::Entry& rest = rows.back();
    rest.set_name(Plural(entries.size() - kProfileRows, "other"));
    rest.set_calls(rest.calls() + entry.calls());
    rest.set_seconds(rest.seconds() + entry.seconds());
  }
  Table table;
  table.Add({"        MS", "    CALLS", heading});
  for (const v1::Profile::Entry& row : rows) {
    table.Add({Milliseconds(row.seconds()), absl::StrFormat("%9s", FormatCount(row.calls())),
               row.name().substr(0, kLongestProfileName)});
  }
  return table.Text() + "\n";
}

}  // namespace

std::string RenderPlan(const v1::JobPlan& plan) {
  const v1::JobSpec& spec = plan.spec();
  Table table;
  table.Add({"Model", absl::StrCat(spec.model().source(), ", ", FormatCount(plan.parameters()),
                                   " parameters, ", ShortName(spec.training().precision()), " on ",
                                   Plural(spec.resources().ranks(),
                                          ShortName(spec.resources().device()) + " rank"))});
  if (spec.has_lora()) {
    table.Add(
        {"LoRA", absl::StrCat("rank ", spec.lora().rank(), ", alpha ", spec.lora().alpha(), ", ",
                              FormatCount(plan.trainable_parameters()), " trainable parameters")});
  }
  std::string rows =
      absl::StrCat(FormatCount(plan.rows_read()), " read, ", FormatCount(plan.rows_kept()),
                   " kept, ", FormatCount(plan.rows_dropped()), " dropped");
  if (plan.rows_held_out() > 0) {
    absl::StrAppend(&rows, ", ", FormatCount(plan.rows_held_out()), " held out");
  }
  table.Add({"Rows", rows});
  AddNotes(plan.notes(), table);
  table.Add({"Tokens", absl::StrCat(FormatCount(plan.tokens()), " an epoch, ",
                                    FormatCount(plan.supervised_tokens()), " of them supervised")});
  if (plan.has_eval()) {
    table.Add({"Evaluation", absl::StrCat(Plural(plan.eval().rows_kept(), "row"), ", ",
                                          Plural(plan.eval().tokens(), "token"))});
    AddNotes(plan.eval().notes(), table);
  }
  table.Add({"Template", plan.template_args().fields().empty() ? "no arguments"
                                                               : ToJson(plan.template_args())});
  AddLengths(plan, table);
  table.Add({"Packing", absl::StrCat(Percent(plan.fill()), " fill, saving ",
                                     Percent(plan.packing_saving()), " of the work of padding")});
  table.Add(
      {"Steps", absl::StrCat(FormatCount(plan.steps()), ", each of ",
                             spec.training().micro_batches_per_step(), " x ",
                             FormatCount(spec.training().tokens_per_micro_batch()), " tokens")});
  if (plan.resume_step() > 0) table.Add({"", absl::StrCat("resumes at step ", plan.resume_step())});
  AddMemory(plan.memory(), table);
  table.Add({"Least memory", FormatBytes(plan.min_memory_bytes()) + " a rank"});
  if (plan.bytes_sent_per_step() > 0) {
    table.Add({"Network", FormatBytes(plan.bytes_sent_per_step()) + " sent by a rank each step"});
  }
  const v1::DiskPlan& disk = plan.disk();
  table.Add({"Disk", absl::StrCat(FormatBytes(disk.needed_bytes()), " needed of ",
                                  FormatBytes(disk.free_bytes()), " free; a checkpoint is ",
                                  FormatBytes(disk.checkpoint_bytes()), ", the model ",
                                  FormatBytes(disk.model_bytes()))});
  if (plan.has_rehearsal()) AddRehearsal(plan.rehearsal(), table);
  for (const std::string& warning : plan.warnings()) table.Add({"Warning", warning});
  return table.Text();
}

std::string RenderExample(const v1::PreviewExample& example, bool colour) {
  const auto supervised = std::ranges::count_if(example.labels(), [](int id) { return id >= 0; });
  std::string text =
      absl::StrCat("--- ", Printable(example.file()), " row ", example.row(), ": ",
                   Plural(example.input_ids_size(), "token"), ", ", supervised, " supervised\n");
  for (const v1::PreviewExample::Span& span : example.spans()) {
    if (span.supervised()) text += colour ? "\033[1;32m" : "[[";
    text += Printable(span.text());
    if (span.supervised()) text += colour ? "\033[0m" : "]]";
  }
  return text + "\n";
}

std::string RenderProfile(const v1::Profile& profile) {
  Table parts;
  parts.Add({"        MS", "    SHARE", absl::StrCat("PART OF STEP ", profile.step())});
  for (const v1::Profile::Entry& part : profile.parts()) {
    const double share = profile.seconds() > 0 ? part.seconds() / profile.seconds() : 0;
    parts.Add({Milliseconds(part.seconds()), absl::StrFormat("%9s", Percent(share)),
               absl::StrReplaceAll(part.name(), {{"_", " "}})});
  }
  Table verdict;
  verdict.Add({"Step", absl::StrFormat("%.2f ms", 1000 * profile.seconds())});
  verdict.Add({"Largest loss", profile.largest_loss().empty()
                                   ? "none that a setting could remove"
                                   : absl::StrReplaceAll(profile.largest_loss(), {{"_", " "}})});
  if (!profile.advice().empty()) verdict.Add({"Advice", profile.advice()});
  if (const int rank = profile.lagging_rank();
      profile.has_lagging_rank() && rank < profile.rank_seconds_size()) {
    verdict.Add({"Lagging", absl::StrFormat("rank %d worked for %.2f ms, and the fastest for %.2f",
                                            rank, 1000 * profile.rank_seconds(rank),
                                            1000 * std::ranges::min(profile.rank_seconds()))});
  }
  verdict.Add({"Trace", profile.trace_path() + ", which Perfetto opens"});
  return absl::StrCat(ProfileTable("HOST OPERATION", profile.host_operations()),
                      ProfileTable("GPU KERNEL", profile.gpu_kernels()), parts.Text(), "\n",
                      verdict.Text());
}

std::string RenderProgress(const v1::JobProgress& progress) {
  std::string text = absl::StrCat("step ", progress.step(), "/", progress.steps());
  if (progress.has_last_step()) {
    const v1::StepMetrics& step = progress.last_step();
    absl::StrAppendFormat(&text, "  loss %.4f", step.loss());
    if (step.has_eval_loss()) absl::StrAppendFormat(&text, "  eval %.4f", step.eval_loss());
    absl::StrAppend(&text, "  ", FormatCount(std::llround(step.tokens_per_second())), " tokens/s");
    if (step.has_mfu()) absl::StrAppend(&text, "  MFU ", Percent(step.mfu()));
  }
  if (progress.has_seconds_left()) {
    absl::StrAppend(&text, "  ", FormatSeconds(progress.seconds_left()), " left");
  }
  return text;
}

std::string RenderAttempt(const v1::Attempt& attempt) {
  std::vector<std::string> hosts;
  for (const v1::Attempt::Host& host : attempt.hosts()) {
    hosts.push_back(absl::StrCat(host.worker(), " (", absl::StrJoin(host.devices(), " "), ")"));
  }
  std::string text = absl::StrCat("attempt ", attempt.number(), " on ", absl::StrJoin(hosts, ", "));
  if (attempt.resumed_step() > 0) absl::StrAppend(&text, ", from step ", attempt.resumed_step());
  if (attempt.has_transport()) {
    const auto rate = static_cast<int64_t>(attempt.transport().gather_bytes_per_second());
    absl::StrAppend(&text, ", over ", attempt.transport().name(), " at ", FormatBytes(rate), "/s");
  }
  if (attempt.outcome()) absl::StrAppend(&text, ": ", ShortName(attempt.outcome()));
  if (attempt.has_failed_rank()) absl::StrAppend(&text, " at rank ", attempt.failed_rank());
  if (attempt.has_failure()) absl::StrAppend(&text, ": ", attempt.failure().message());
  return Printable(text);
}

std::string RenderJob(const v1::Job& job) {
  Table table;
  table.Add({"Job", absl::StrCat(job.id(), " ", job.spec().name())});
  table.Add({"State", absl::StrCat(ShortName(job.state()), ": ", job.status())});
  table.Add({"Created", absl::StrCat(When(job.create_time()), " by ", job.creator(), " of team ",
                                     job.team())});
  if (job.has_end_time()) table.Add({"Ended", When(job.end_time())});
  table.Add({"Model", job.spec().model().source()});
  table.Add({"Output", job.spec().output().dir()});
  if (job.has_plan()) table.Add({"Progress", RenderProgress(job.progress())});
  if (const v1::JobProgress& progress = job.progress(); progress.has_eval_loss()) {
    std::string loss = absl::StrFormat("loss %.4f", progress.eval_loss());
    if (progress.has_initial_eval_loss()) {
      absl::StrAppendFormat(&loss, ", from %.4f before training", progress.initial_eval_loss());
    }
    table.Add({"Evaluation", loss});
  }
  for (const v1::Attempt& attempt : job.attempts()) table.Add({"Attempt", RenderAttempt(attempt)});
  for (const v1::CheckpointInfo& checkpoint : job.checkpoints()) {
    table.Add(
        {"Checkpoint", absl::StrCat("step ", checkpoint.step(), ", ",
                                    FormatBytes(checkpoint.bytes()), " in ", checkpoint.dir())});
  }
  for (const std::string& warning : job.warnings()) table.Add({"Warning", warning});
  return table.Text();
}

std::string RenderJobs(const v1::ListJobsResponse& page) {
  Table table;
  table.Add({"ID", "NAME", "TEAM", "RANKS", "STATE", "STEP", "STATUS"});
  for (const v1::Job& job : page.jobs()) {
    table.Add({job.id(), job.spec().name(), job.team(),
               absl::StrCat(job.spec().resources().ranks()), ShortName(job.state()),
               absl::StrCat(job.progress().step(), "/", job.progress().steps()),
               job.status().substr(0, job.status().find('\n'))});
  }
  return table.Text();
}

std::string RenderWorkers(const v1::ListWorkersResponse& fleet) {
  Table table;
  table.Add({"WORKER", "STATE", "DEVICE", "MODEL", "USE"});
  for (const v1::Worker& worker : fleet.workers()) {
    std::string name = worker.name();
    std::string state = ShortName(worker.state());
    if (worker.devices().empty()) table.Add({name, state, "none"});
    for (const v1::WorkerDevice& device : worker.devices()) {
      std::string model = device.name();
      if (device.memory_bytes() > 0) model += ", " + FormatBytes(device.memory_bytes());
      std::string use = device.problem().empty() ? "free" : "not offered: " + device.problem();
      table.Add({std::exchange(name, ""), std::exchange(state, ""), device.id(), model,
                 device.job_id().empty() ? use : device.job_id()});
    }
  }
  return table.Text();
}

std::string RenderTokens(const v1::ListTokensResponse& list) {
  Table table;
  table.Add({"NAME", "ROLE", "TEAM", "CREATED"});
  for (const v1::Token& token : list.tokens()) {
    table.Add({token.name(), ShortName(token.role()), token.team(), When(token.create_time())});
  }
  return table.Text();
}

std::string RenderLogLine(const v1::LogLine& line) {
  const std::string source = line.attempt() == 0
                                 ? "prepare"
                                 : absl::StrCat("attempt ", line.attempt(), " rank ", line.rank());
  return absl::StrCat(When(line.time()), " [", source, "] ", Printable(line.text()), "\n");
}

}  // namespace temper
