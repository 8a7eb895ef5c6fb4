// The kernels of one instruction set. Included once for each, with DDPNORM_ISA as its name.
#include "kernels.h"

namespace ddpnorm::DDPNORM_ISA {

void run(List<SpectralNormForward>, const Launch&);
void run(List<SpectralNormBackward>, const Launch&);
void run(const BatchNormStatistics&, const Launch&);
void run(const BatchNormNormalize&, const Launch&);
void run(const BatchNormGradientSums&, const Launch&);
void run(const BatchNormInputGradient&, const Launch&);

}  // namespace ddpnorm::DDPNORM_ISA
