//! Tensors as views: for reading, for writing in place, and new ones.

use std::cell::RefCell;
use std::sync::Arc;

use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, CudaStorage, DType, Device, InplaceOp1, Layout, Result, Shape, Storage, StorageRef,
    Tensor,
};

use super::storage::{self, element_type};
use super::{argument_error, context, ensure};
use crate::interop::{RawTensor, TensorId};
use crate::{Dyn, Element, View, ViewMut};

fn raw(storage: *mut [u8], layout: &Layout, dtype: DType) -> Result<RawTensor<'_>> {
    let dtype = element_type(dtype)?;
    let offset = layout.start_offset();
    Ok(RawTensor { storage, dtype, offset, dims: layout.dims(), strides: layout.stride() })
}

/// The tensor itself if it can be borrowed, and else a copy.
pub(super) fn in_rows(tensor: &Tensor) -> Result<Tensor> {
    let is_matrix = RawTensor::is_matrix(tensor.dims(), tensor.stride());
    if is_matrix { Ok(tensor.clone()) } else { tensor.force_contiguous() }
}

/// Checks that an argument has rows of f32 or bf16, and gives it [`in_rows`].
pub(super) fn floats(op: &str, name: &str, tensor: &Tensor) -> Result<Tensor> {
    expect_float(op, name, tensor.dtype())?;
    let shape = tensor.dims();
    ensure!(shape.len() >= 2, "{op}: `{name}` has shape {shape:?}, expected two axes or more");
    in_rows(tensor)
}

pub(super) fn expect_float(op: &str, name: &str, dtype: DType) -> Result<()> {
    let is_float = matches!(dtype, DType::F32 | DType::BF16);
    ensure!(is_float, "{op}: `{name}` is {}, expected f32 or bf16", dtype.as_str());
    Ok(())
}

/// Checks an argument's type, and gives it [`in_rows`].
pub(super) fn typed(op: &str, name: &str, tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    let found = tensor.dtype();
    ensure!(found == dtype, "{op}: `{name}` is {}, expected {}", found.as_str(), dtype.as_str());
    in_rows(tensor)
}

/// The axes that count a tensor's rows.
pub(super) fn leading(tensor: &Tensor) -> &[usize] {
    tensor.dims().split_last().map_or(&[], |(_, leading)| leading)
}

/// A tensor that is lent to ops. candle's writes to it wait meanwhile.
pub struct Borrowed<'a> {
    view: View<'a, Dyn>,
    storage: StorageRef<'a>,
}

/// Lends a tensor as a matrix, in place. Its last axis is the columns, but a single axis is one column.
pub fn borrow(tensor: &Tensor) -> Result<Borrowed<'_>> {
    let ctx = context(tensor.device())?;
    let (storage, layout) = tensor.storage_and_layout();
    // SAFETY: the storage stays locked for reading, and the view is given out for no longer.
    let view = unsafe { raw(storage::readable(&storage)?, layout, tensor.dtype())?.view(&ctx) }?;
    Ok(Borrowed { view, storage })
}

/// Lends tensors to `work` for reading.
pub(super) fn read<const N: usize, R>(
    tensors: [&Tensor; N],
    work: impl FnOnce([View<'_, Dyn>; N]) -> crate::Result<R>,
) -> Result<R> {
    read_all(tensors.map(Some), |views| {
        work(std::array::from_fn(|at| views[at].expect("it was given")))
    })
}

/// The same for any number, of which some may be absent.
pub(super) fn read_all<'a, R>(
    tensors: impl IntoIterator<Item = Option<&'a Tensor>>,
    work: impl FnOnce(&[Option<View<'_, Dyn>>]) -> crate::Result<R>,
) -> Result<R> {
    let borrowed = tensors.into_iter().map(|tensor| tensor.map(borrow).transpose());
    let borrowed = borrowed.collect::<Result<Vec<_>>>()?;
    Ok(work(&Vec::from_iter(borrowed.iter().map(|own| own.as_ref().map(Borrowed::untyped))))?)
}

impl Borrowed<'_> {
    /// The memory, for reading. `T` must be the tensor's type.
    pub fn view<T: Element>(&self) -> Result<View<'_, T>> {
        Ok(self.untyped().typed()?)
    }

    pub(super) fn untyped(&self) -> View<'_, Dyn> {
        self.view
    }
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        // It cannot fail, as it did not when the borrow began.
        let _ = storage::readable(&self.storage);
    }
}

impl std::fmt::Debug for Borrowed<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Borrowed").field(&self.view).finish()
    }
}

/// Equal for tensors that are views of one storage.
pub(super) fn storage_key(tensor: &Tensor) -> usize {
    std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0).addr()
}

pub(super) fn tensor_id(tensor: &Tensor) -> TensorId {
    TensorId {
        storage: storage_key(tensor),
        dims: tensor.dims().into(),
        is_contiguous: tensor.is_contiguous() && tensor.layout().start_offset() == 0,
        owner: Arc::new(tensor.detach()),
    }
}

/// Lends tensors to `work` for writing in place, shaped as by [`borrow`]. Gradients know nothing of it.
///
/// Two that share their storage are an error. candle locks each storage meanwhile, so this never
/// returns if the same thread has [borrowed](borrow) one of them, or `work` gives one to candle.
pub fn borrow_mut<const N: usize, R>(
    tensors: [&Tensor; N],
    work: impl FnOnce([ViewMut<'_, Dyn>; N]) -> Result<R>,
) -> Result<R> {
    write(&tensors, |views| work(views.try_into().expect("there is a view of each tensor")))
}

/// Refuses an input that an output's lock would shut out.
pub(super) fn expect_apart(
    op: &str,
    name: &str,
    input: &Tensor,
    outputs: &[&Tensor],
) -> Result<()> {
    let shared = outputs.iter().any(|output| storage_key(output) == storage_key(input));
    ensure!(!shared, "{op}: `{name}` shares its storage with a tensor that is written");
    Ok(())
}

/// [`borrow_mut`] for any number of tensors.
pub(super) fn write<R>(
    tensors: &[&Tensor],
    work: impl FnOnce(Vec<ViewMut<'_, Dyn>>) -> Result<R>,
) -> Result<R> {
    // Threads that lock in one order cannot wait for each other.
    let mut order = Vec::from_iter(tensors.iter().map(|tensor| storage_key(tensor)).zip(0..));
    order.sort_unstable();
    if let Some(pair) = order.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        let [first, second] = [pair[0].1, pair[1].1];
        let cause =
            format!("tensors {first} and {second} are both written, but share their storage");
        return Err(argument_error(cause));
    }
    let order = Vec::from_iter(order.into_iter().map(|(_, at)| (at, tensors[at])));
    let mut work = Some(work);
    let mut result = None;
    lock_all(&order, &mut Vec::new(), &mut |views| {
        views.sort_unstable_by_key(|&(at, _)| at);
        result = work.take().map(|work| work(views.drain(..).map(|(_, view)| view).collect()));
    })?;
    result.expect("every lock calls on")
}

type Views = Vec<(usize, ViewMut<'static, Dyn>)>;

/// candle lends a storage for writing only inside an op, so the ops nest, as deep as the list is long.
fn lock_all(
    tensors: &[(usize, &Tensor)],
    views: &mut Views,
    work: &mut dyn FnMut(&mut Views),
) -> Result<()> {
    let Some((&(at, tensor), rest)) = tensors.split_first() else {
        work(views);
        return Ok(());
    };
    let ctx = context(tensor.device())?;
    let mut inside = |storage, layout: &Layout| {
        // SAFETY: the storage is locked for writing until `work` returns, and no view outlives that.
        views.push((at, unsafe { raw(storage, layout, tensor.dtype())?.view_mut(&ctx) }?));
        stacker::maybe_grow(1 << 20, 8 << 20, || lock_all(rest, views, work))
    };
    tensor.inplace_op1(&Lock(RefCell::new(&mut inside)))
}

type Inside<'a> = &'a mut dyn FnMut(*mut [u8], &Layout) -> Result<()>;

struct Lock<'a>(RefCell<Inside<'a>>);

impl InplaceOp1 for Lock<'_> {
    fn name(&self) -> &'static str {
        "borrow_mut"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        storage::write_host(storage, |span| self.0.borrow_mut()(span, layout))
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, layout: &Layout) -> Result<()> {
        storage::write_gpu(storage, |span| self.0.borrow_mut()(span, layout))
    }
}

/// A tensor in the making.
pub(super) struct Output {
    storage: Storage,
    shape: Shape,
    view: ViewMut<'static, Dyn>,
}

impl Output {
    /// The caller writes all of it.
    pub fn new(device: &Device, dtype: DType, shape: impl Into<Shape>) -> Result<Self> {
        let shape = shape.into();
        let mut storage = storage::allocate(device, dtype, &shape)?;
        let layout = Layout::contiguous(&shape);
        let raw = raw(storage::writable(&mut storage)?, &layout, dtype)?;
        // SAFETY: nothing else has the storage, and the view is only lent while this value has it.
        Ok(Self { view: unsafe { raw.view_mut(&context(device)?) }?, storage, shape })
    }

    pub fn like(tensor: &Tensor) -> Result<Self> {
        Self::new(tensor.device(), tensor.dtype(), tensor.shape())
    }

    /// Like a tensor, but for the type and the last axis.
    pub fn per_row(tensor: &Tensor, dtype: DType, cols: usize) -> Result<Self> {
        Self::new(tensor.device(), dtype, [leading(tensor), &[cols]].concat())
    }

    pub fn zeroed(mut self) -> Result<Self> {
        let device = self.storage.device();
        if !device.is_cpu() {
            context(&device)?.zero(self.untyped())?;
        }
        Ok(self)
    }

    pub fn untyped(&mut self) -> ViewMut<'_, Dyn> {
        self.view.view_mut()
    }

    /// `T` has the size of the elements, so u32 can be written as i32.
    pub fn view<T: Element>(&mut self) -> Result<ViewMut<'_, T>> {
        Ok(self.untyped().reinterpret()?)
    }

    pub fn finish(mut self) -> Result<(Storage, Shape)> {
        storage::writable(&mut self.storage)?;
        Ok((self.storage, self.shape))
    }

    /// A tensor that has no gradient.
    pub fn tensor(self) -> Result<Tensor> {
        let (storage, shape) = self.finish()?;
        Ok(Tensor::from_storage(storage, shape, BackpropOp::none(), false))
    }
}

/// Evaluates an expression with `$T` naming the type of a tensor that is f32 or bf16.
macro_rules! with_float {
    ($dtype:expr, $T:ident => $body:expr) => {
        if $dtype == candle_core::DType::F32 {
            type $T = f32;
            $body
        } else {
            type $T = $crate::bf16;
            $body
        }
    };
}
pub(super) use with_float;

/// A tensor of f32 or bf16 in either type, with no gradient.
pub(super) fn cast(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    let tensor = in_rows(&tensor.detach())?;
    if tensor.dtype() == dtype {
        return Ok(tensor);
    }
    let ctx = context(tensor.device())?;
    let from = borrow(&tensor)?;
    let mut out = Output::new(tensor.device(), dtype, tensor.shape())?;
    with_float!(tensor.dtype(), X => with_float!(dtype, Y => {
        crate::ops::cast(&ctx, from.view::<X>()?, out.view::<Y>()?)?
    }));
    out.tensor()
}
