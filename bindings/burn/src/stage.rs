//! A block's tensors as operands, and the buffers for their gradients.

use burn::backend::DispatchTensor;
use fused_moe::model::{ByRole, Role};
use fused_moe::{Dyn, Result, View, ViewMut};

use crate::autodiff::{InputGradients, is_tracked};
use crate::backend::{Backend, Buffer, BufferMut, Lease};
use crate::layer::field_name;

/// Those that one node of the graph reads, in the order of their roles.
pub(crate) struct Stage(Vec<Operand>);

struct Operand {
    role: Role,
    buffer: Buffer,
    is_tracked: bool,
}

/// For each operand that is tracked, the buffer of its gradient.
type Grads = Vec<Option<BufferMut>>;

impl Stage {
    /// It also gives the same tensors as inputs of the node.
    pub fn new(
        backend: &Backend,
        tensors: &ByRole<DispatchTensor>,
        is_read: impl Fn(Role) -> bool,
    ) -> Result<(Self, Vec<DispatchTensor>)> {
        let mut operands = Vec::new();
        let mut parameters = Vec::new();
        for (role, tensor) in tensors.iter().filter(|(role, _)| is_read(*role)) {
            let buffer = backend.read(field_name(role), tensor)?;
            operands.push(Operand { role, buffer, is_tracked: is_tracked(tensor) });
            parameters.push(tensor.clone());
        }
        Ok((Self(operands), parameters))
    }

    pub fn views<'a>(&'a self, lease: &'a Lease<'_>) -> Result<ByRole<View<'a, Dyn>>> {
        self.0.iter().map(|operand| Ok((operand.role, operand.buffer.view(lease)?))).collect()
    }

    pub fn allocate_grads(&self, backend: &Backend) -> Result<Grads> {
        let allocate =
            |operand: &Operand| backend.allocate(operand.buffer.shape(), operand.buffer.dtype());
        self.0
            .iter()
            .map(|operand| operand.is_tracked.then(|| allocate(operand)).transpose())
            .collect()
    }

    pub fn lend_grads<'a>(
        &self,
        grads: &'a mut Grads,
        lease: &'a Lease<'_>,
    ) -> Result<ByRole<ViewMut<'a, Dyn>>> {
        let mut views = ByRole::default();
        for (operand, grad) in self.0.iter().zip(grads) {
            if let Some(grad) = grad {
                views.insert(operand.role, grad.view_mut(lease)?);
            }
        }
        Ok(views)
    }
}

pub(crate) fn gradients(grads: Grads) -> InputGradients {
    grads.into_iter().map(|grad| grad.map(BufferMut::into_tensor)).collect()
}
