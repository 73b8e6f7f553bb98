// Location pooling: a depthwise convolution with a weight for each position of the window.
//
// Cost: O(n) for a window of n values. Invariant: taps and weights are both in tie order.
#ifndef ORDPOOL_CPU_SLIDING_LOCATION_WINDOWS_H_
#define ORDPOOL_CPU_SLIDING_LOCATION_WINDOWS_H_

#include "cpu/sliding/window_region.h"

namespace ordpool::cpu {

// Takes `region` by value so that the compiler knows that stores do not alias it.
template <class T>
void PoolLocationWindows(const WindowRegion<T> region) {
  using V = WideVector<T>;
  const auto load_value = [&, lower_bound = region.lower_bound()](const Window<T>& window,
                                                                  int tap) {
    return Lanes<T>::Max(lower_bound, Load(window.input + region.input_taps[tap]));
  };
  if (!region.backward) {
    return region.ForEachWindow([&](const Window<T>& window, int64_t group) {
      region.PrefetchInput(window);
      V sum{};
      for (int i = 0; i < region.values; ++i)
        sum += region.weights[group * region.values + i] * load_value(window, i);
      StoreOrStream(window.pooled, sum, region.pooled.streaming);
    });
  }
  region.ForEachWindow([&](const Window<T>& window, int64_t group) {
    region.PrefetchInput(window);
    const V dy = Load(window.pooled);
    for (int i = 0; i < region.values; ++i) {
      const V x = load_value(window, i);
      if (region.weight_grads) region.weight_grads[group * region.values + i] += dy * x;
      T* to = window.input_grad + region.input_grad_taps[i];
      const V grad =
          (region.accumulate ? Load(to) : V{}) + dy * region.weights[group * region.values + i];
      StoreOrStream(to, region.relu ? Lanes<T>::GetReluGradient(x, grad) : grad,
                    region.input_grad.streaming);
    }
  });
}

}  // namespace ordpool::cpu

#endif  // ORDPOOL_CPU_SLIDING_LOCATION_WINDOWS_H_
