// Leads the search for libcuda.so.1 to the simulated driver.
#pragma once

#include "../simulator.h"

#define RTLD_NOW 2
#define dlopen simulator::open_driver
#define dlsym simulator::driver_symbol
