// The Python module. `make stubs` generates kernels/_native.pyi from it.
#include "python/bindings.hpp"

NB_MODULE(_native, module) {
    using namespace kvfold;
    nb::set_leak_warnings(false); // a model that lives until the interpreter ends still has its decoder
    nb::exception<ReadError>(module, "ReadError", PyExc_OSError);
    module.def("kernel_names", &kernel_names, "The kernels that this CPU can run, fastest first.");
    module.def("is_threaded", [] {
#if defined(_OPENMP)
        return true;
#else
        return false;
#endif
    });
    bind_attention(module);
    bind_weights(module);
    bind_decoder(module);
}
