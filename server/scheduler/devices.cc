#include "server/scheduler/devices.h"

#include <algorithm>
#include <numeric>

namespace temper::scheduler {
namespace {

bool Has(const auto& list, int value) { return std::ranges::find(list, value) != list.end(); }

int RanksIn(int slots, int64_t share, int64_t need) {
  return share == 0 || need <= share ? slots : static_cast<int>(slots * share / need);
}

int HostsThatTake(const auto& capacities, int ranks) {
  int hosts = 0;
  for (const auto& [capacity, count] : capacities) hosts += capacity >= ranks ? count : 0;
  return hosts;
}

// The fewest hosts. Ranks shard within a host only if all hosts have the same count, which is worth
// up to twice as many. Empty if the hosts are too few.
Shape BestShape(const auto& capacities, int ranks) {
  Shape shape;
  int sum = 0;
  for (const auto& [capacity, count] : capacities) {
    for (int i = 0; i < count && capacity > 0 && sum < ranks; ++i) {
      sum += shape.emplace_back(capacity);
    }
  }
  if (sum < ranks) return {};
  for (int hosts = std::ssize(shape); hosts <= 2 * std::ssize(shape); ++hosts) {
    if (ranks % hosts == 0 && HostsThatTake(capacities, ranks / hosts) >= hosts) {
      shape.assign(hosts, ranks / hosts);
      return shape;
    }
  }
  for (; sum > ranks; --sum) --*std::max_element(shape.rbegin(), shape.rend());
  return shape;
}

}  // namespace

// Chooses a host for each slice in turn: the one that costs least to clear.
class Devices::Search {
 public:
  Search(const Devices& devices, const Demand& demand, const Evictable& evictable,
         const std::vector<int>& victims)
      : devices_(devices),
        evictable_(evictable),
        result_{.demand = demand},
        doomed_(evictable.size()),
        room_(devices.hosts_.size()),
        used_(devices.hosts_.size()) {
    for (const int host : hosts()) room_[host] = devices.hosts_[host].free[kSoon];
    for (const int host : demand.avoided_hosts) used_[host] = true;
    for (const int job : victims) Doom(job);
  }

  Capacities Obtainable() const {
    Capacities capacities;
    for (const int host : hosts()) {
      if (used_[host]) continue;
      int slots = room_[host];
      for (const Tenant& tenant : devices_.hosts_[host].tenants) {
        if (evictable_[tenant.job] && !doomed_[tenant.job]) slots += tenant.slots;
      }
      const int64_t share = devices_.state_.hosts[host].memory_share;
      ++capacities[RanksIn(slots, share, result_.demand.host_memory)];
    }
    return capacities;
  }

  // The hosts must be obtainable.
  Eviction Clear(const Shape& shape) && {
    const size_t given = result_.victims.size();
    for (const int ranks : shape) {
      std::optional<std::pair<Cost, int>> best;
      for (const int host : hosts()) {
        const auto cost = used_[host] ? std::nullopt : Choose(host, ranks);
        if (cost && (!best || *cost < best->first)) best = {*cost, host};
      }
      const int host = best.value().second;
      Choose(host, ranks);
      for (const Tenant& tenant : chosen_) Doom(tenant.job);
      used_[host] = true;
      room_[host] -= devices_.SlotsFor(result_.demand, host, ranks);
      result_.slices.push_back({host, ranks});
    }
    // A later victim that spans hosts may have made room on an earlier host too.
    for (size_t i = result_.victims.size(); i-- > given;) {
      const auto& held = devices_.holdings_[result_.victims[i]];
      if (std::ranges::any_of(held, [&](auto& h) { return room_[h.first] < h.second; })) continue;
      for (const auto& [host, slots] : held) room_[host] -= slots;
      result_.victims.erase(result_.victims.begin() + static_cast<int>(i));
    }
    return std::move(result_);
  }

 private:
  // The victims' highest priority and their ranks, the slots to wait for, and those left over.
  using Cost = std::tuple<int, int, int, int>;

  const std::vector<int>& hosts() const { return devices_.pools_[result_.demand.model].hosts; }

  void Doom(int job) {
    doomed_[job] = true;
    result_.victims.push_back(job);
    for (const auto& [host, slots] : devices_.holdings_[job]) room_[host] += slots;
  }

  // Leaves in `chosen_` the tenants that would have to go.
  std::optional<Cost> Choose(int host, int ranks) {
    const int slots = devices_.SlotsFor(result_.demand, host, ranks);
    int spare = room_[host] - slots;
    chosen_.clear();
    for (const Tenant& tenant : devices_.hosts_[host].tenants) {
      if (spare >= 0) break;
      if (!evictable_[tenant.job] || doomed_[tenant.job]) continue;
      spare += chosen_.emplace_back(tenant).slots;
    }
    if (spare < 0) return std::nullopt;
    int priority = std::numeric_limits<int>::min();
    int stopped = 0;
    for (int i = std::ssize(chosen_) - 1; i >= 0; --i) {
      if (chosen_[i].slots <= spare) {
        spare -= chosen_[i].slots;
        chosen_.erase(chosen_.begin() + i);
      } else {
        const RunningJob& victim = devices_.state_.running[chosen_[i].job];
        priority = std::max(priority, victim.job.priority);
        stopped += victim.ranks;
      }
    }
    return Cost(priority, stopped, std::max(0, slots - devices_.hosts_[host].free[kNow]), spare);
  }

  const Devices& devices_;
  const Evictable& evictable_;
  Eviction result_;
  std::vector<bool> doomed_;
  std::vector<int> room_;
  std::vector<bool> used_;
  std::vector<Tenant> chosen_;
};

Devices::Devices(const State& state)
    : state_(state),
      hosts_(state.hosts.size()),
      pools_(state.model_memory.size()),
      holdings_(state.running.size()) {
  std::vector<int> free;
  for (int host = 0; host < std::ssize(hosts_); ++host) {
    hosts_[host].size = free.emplace_back(state.hosts[host].free) + state.hosts[host].away;
  }
  std::vector<int> order(state.running.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int i) {
    return std::pair(state.running[i].job.priority, -state.running[i].job.ticket);
  });
  for (const int job : order) {
    const RunningJob& running = state.running[job];
    const Needs& needs = running.job.NeedsOn(running.ranks);
    for (const auto& [host, ranks] : running.slices) {
      const int64_t memory = needs.HostMemoryBeside(state.model_memory[state.hosts[host].model]);
      const int wanted = SlotsFor({.host_memory = memory}, host, ranks);
      const int idled = std::min(wanted - ranks, free[host]);
      free[host] -= idled;
      hosts_[host].size += ranks;
      hosts_[host].tenants.push_back({job, ranks + idled});
      holdings_[job].emplace_back(host, ranks + idled);
    }
  }
  for (int host = 0; host < std::ssize(hosts_); ++host) {
    const int64_t share = state.hosts[host].memory_share;
    Pool& pool = pools_[state.hosts[host].model];
    pool.hosts.push_back(host);
    ++pool.kinds[{hosts_[host].size, share}];
    if (share > 0) pool.least_share = std::min(pool.least_share, share);
    for (const When when : {kNow, kSoon}) Change(host, when, free[host]);
  }
  for (int job = 0; job < std::ssize(state.running); ++job) {
    if (state.running[job].yielding) Expect(job);
  }
}

int Devices::SlotsFor(const Demand& demand, int host, int ranks) const {
  const int64_t share = state_.hosts[host].memory_share;
  if (share == 0 || demand.host_memory <= share) return ranks;
  return static_cast<int>(std::min<int64_t>((ranks * demand.host_memory - 1) / share + 1, 1 << 20));
}

void Devices::Change(int host, When when, int slots) {
  if (slots == 0) return;
  Pool& pool = pools_[state_.hosts[host].model];
  int& free = hosts_[host].free[when];
  pool.open[when].erase({free, host});
  free += slots;
  pool.free[when] += slots;
  if (free > 0) pool.open[when].emplace(free, host);
}

void Devices::Add(const Demand& demand, const std::vector<Slice>& slices, int sign) {
  for (const auto& [host, ranks] : slices) {
    for (const When when : {kNow, kSoon}) Change(host, when, sign * SlotsFor(demand, host, ranks));
  }
}

void Devices::Promise(const Demand& demand, const std::vector<Slice>& slices) {
  for (const auto& [host, ranks] : slices) {
    Change(host, kSoon, -SlotsFor(demand, host, ranks));
    Change(host, kNow, std::min(0, hosts_[host].free[kSoon] - hosts_[host].free[kNow]));
  }
}

void Devices::Expect(int job) {
  for (const auto& [host, slots] : holdings_[job]) Change(host, kSoon, slots);
}

void Devices::Vacate(int job, int sign) {
  for (const auto& [host, slots] : holdings_[job]) {
    for (const When when : {kNow, kSoon}) Change(host, when, sign * slots);
  }
}

bool Devices::IsFree(const Demand& demand, const std::vector<Slice>& slices) const {
  return std::ranges::all_of(slices, [&](const Slice& slice) {
    return hosts_[slice.host].free[kNow] >= SlotsFor(demand, slice.host, slice.ranks);
  });
}

const std::vector<Shape>& Devices::ShapesOf(const Demand& demand) {
  const Pool& pool = pools_[demand.model];
  const int64_t need = demand.host_memory <= pool.least_share ? 0 : demand.host_memory;
  const auto [known, is_new] = shapes_.try_emplace(
      {demand.model, demand.ranks, need,
       std::vector<int>(demand.avoided_hosts.begin(), demand.avoided_hosts.end())});
  std::vector<Shape>& shapes = known->second;
  if (!is_new) return shapes;

  Capacities capacities;
  for (const auto& [kind, count] : pool.kinds) {
    capacities[RanksIn(kind.first, kind.second, need)] += count;
  }
  for (const int host : demand.avoided_hosts) {
    if (state_.hosts[host].model != demand.model) continue;
    --capacities[RanksIn(hosts_[host].size, state_.hosts[host].memory_share, need)];
  }
  Shape best = BestShape(capacities, demand.ranks);
  if (best.empty()) return shapes;
  shapes.push_back(std::move(best));
  // A fleet's smaller hosts serve too, if the job takes them whole.
  for (const auto& [capacity, count] : capacities) {
    if (capacity == 0 || capacity >= shapes[0][0] || demand.ranks % capacity != 0) continue;
    if (count >= demand.ranks / capacity) shapes.emplace_back(demand.ranks / capacity, capacity);
  }
  return shapes;
}

std::vector<Slice> Devices::Place(const Demand& demand, When when) {
  const Pool& pool = pools_[demand.model];
  if (pool.free[when] < demand.ranks) return {};
  const auto& open = pool.open[when];
  for (const Shape& shape : ShapesOf(demand)) {
    std::vector<Slice> slices;
    auto next = open.end();
    for (const int ranks : shape) {
      const bool same = !slices.empty() && slices.back().ranks == ranks;
      next = std::find_if(
          same ? std::next(next) : open.lower_bound({ranks, 0}), open.end(),
          [&](const std::pair<int, int>& entry) {
            const auto [free, host] = entry;
            return free >= SlotsFor(demand, host, ranks) && !Has(demand.avoided_hosts, host) &&
                   (shape.front() == ranks || std::ranges::count(slices, host, &Slice::host) == 0);
          });
      if (next == open.end()) break;
      slices.push_back({next->second, ranks});
    }
    if (slices.size() == shape.size()) return slices;
  }
  return {};
}

std::optional<Eviction> Devices::FindRoom(const Demand& demand, const Evictable& evictable,
                                          const std::vector<int>& victims, bool any_shape) {
  Search search(*this, demand, evictable, victims);
  const Capacities obtainable = search.Obtainable();
  for (const Shape& shape : ShapesOf(demand)) {
    int needed = 0;
    if (std::ranges::all_of(shape,
                            [&](int n) { return HostsThatTake(obtainable, n) >= ++needed; })) {
      return std::move(search).Clear(shape);
    }
  }
  const Shape shape = any_shape ? BestShape(obtainable, demand.ranks) : Shape();
  if (shape.empty()) return std::nullopt;
  return std::move(search).Clear(shape);
}

}  // namespace temper::scheduler
