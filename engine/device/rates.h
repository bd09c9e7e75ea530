#ifndef TEMPER_ENGINE_DEVICE_RATES_H_
#define TEMPER_ENGINE_DEVICE_RATES_H_

namespace temper::engine {

// What a GPU and its links sustain, a second. The defaults were measured on an H100 SXM at its
// power limit, and the networks' are 80% of NVLink's and of eight 400 Gb/s ports' rates.
struct Rates {
  double gemm_flops = 690e12;
  double memory_bytes = 2.5e12;
  int sms = 132;
  double upload_bytes = 46e9;
  double download_bytes = 53e9;
  double both_ways_bytes = 62e9;  // The two together, while both run.
  // The bus bandwidth of collectives.
  double within_host_bytes = 360e9;
  double between_hosts_bytes = 320e9;
};

}  // namespace temper::engine

#endif  // TEMPER_ENGINE_DEVICE_RATES_H_
