// What a native module provides. cpu/ and cuda/ each define these, and bindings.cpp binds either.
#pragma once

#include <string>
#include <vector>

#include "batch_norm.h"
#include "spectral_norm.h"

namespace ddpnorm {

// CPU: the instruction sets that this machine can run, best last. CUDA: the architectures built.
std::vector<std::string> targets();

// Whether a call on so few elements runs on the caller's thread, and is over in microseconds.
bool is_brief(int64_t elements);

// A failure is thrown as a std::exception.
void run(List<SpectralNormForward>, const Launch&);
void run(List<SpectralNormBackward>, const Launch&);
void run(const BatchNormStatistics&, const Launch&);
void run(const BatchNormNormalize&, const Launch&);
void run(const BatchNormGradientSums&, const Launch&);
void run(const BatchNormInputGradient&, const Launch&);

}  // namespace ddpnorm
