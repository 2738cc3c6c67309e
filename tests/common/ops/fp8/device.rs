//! The FP8 ops on a device, through the public API.

use fused_moe::ops::{self, DequantizeOptions, Plan, QuantizeOptions, SwigluOptions};
use fused_moe::{
    Context, DType, Element, Matrix, Operand, QuantizedView, QuantizedViewMut, Scheme, bf16,
};

use super::{Form, Fp8, Input, Quantizing, Stack};
use crate::common::ops::device::select;
use crate::common::ops::{Gated, Routing, Rows};
use crate::common::probe::fill_gaussian;
use crate::common::{Array, Outcome, Placed, Stage, typed};

pub struct PlacedFp8 {
    /// Grouped codes cannot have gaps, so they are placed as one row.
    codes: Placed,
    scales: Placed,
    shape: [usize; 2],
    scheme: Scheme,
}

/// Pairs the codes with their scales, which are of either type.
macro_rules! pair {
    ($placed:expr, $Quantized:ident, $view:ident) => {{
        let PlacedFp8 { codes, scales, shape, scheme } = $placed;
        let codes = codes.$view::<Q>();
        let codes = if codes.shape() == *shape { codes } else { codes.reshape(*shape).unwrap() };
        typed!([F32 f32, I32 i32] S = scales.dtype => {
            $Quantized::new(codes, scales.$view::<S>(), *scheme).unwrap()
        })
    }};
}

impl PlacedFp8 {
    pub fn view<Q: fused_moe::Fp8>(&self) -> QuantizedView<'_, Q> {
        pair!(self, QuantizedView, view)
    }

    pub fn view_mut<Q: fused_moe::Fp8>(&mut self) -> QuantizedViewMut<'_, Q> {
        pair!(self, QuantizedViewMut, view_mut)
    }

    pub fn read(&self) -> Outcome<Fp8> {
        if self.codes.is_probed {
            return Ok(Fp8 { codes: self.codes.read()?, scales: self.scales.read()? });
        }
        let flat = self.codes.read()?.bits.concat();
        let codes =
            Array::from_fn(self.codes.dtype, self.shape, |r, c| flat[r * self.shape[1] + c]);
        Ok(Fp8 { codes, scales: self.scales.read()? })
    }
}

impl Stage<'_> {
    /// A dirty output.
    pub fn fp8_output(
        &mut self,
        shape: [usize; 2],
        form: Form,
        stack: Stack,
    ) -> Outcome<PlacedFp8> {
        let scheme = form.scheme(stack);
        if self.probe.is_some() {
            return self.fp8_for_probe(shape, form, stack, false);
        }
        let placed = if form.grouped { [1, shape[0] * shape[1]] } else { shape };
        let scales = self.output(scheme.scale_dtype(), scheme.scale_shape(shape))?;
        Ok(PlacedFp8 { codes: self.output(form.dtype, placed)?, scales, shape, scheme })
    }

    pub fn fp8_input(&mut self, x: &Fp8, form: Form, stack: Stack) -> Outcome<PlacedFp8> {
        let shape = x.codes.shape();
        if self.probe.is_some() {
            return self.fp8_for_probe(shape, form, stack, self.fills_blanks());
        }
        let codes = self.input(&x.codes)?;
        Ok(PlacedFp8 { codes, scales: self.input(&x.scales)?, shape, scheme: form.scheme(stack) })
    }

    /// Zeros, or quantised gaussian values if `is_filled`. A flaw spoils codes and scales alike.
    fn fp8_for_probe(
        &mut self,
        shape: [usize; 2],
        form: Form,
        stack: Stack,
        is_filled: bool,
    ) -> Outcome<PlacedFp8> {
        let (ctx, shape) = self.next_operand(shape);
        let scheme = form.scheme(stack);
        let codes = Placed::zeros(ctx, form.dtype, shape)?;
        let scales = Placed::zeros(ctx, scheme.scale_dtype(), scheme.scale_shape(shape))?;
        let mut placed = PlacedFp8 { codes, scales, shape, scheme };
        if is_filled {
            let mut values = Matrix::<bf16>::zeros(ctx, shape)?;
            fill_gaussian(ctx, values.view_mut())?;
            typed!(fp8 Q = form.dtype => {
                ops::quantize(ctx, &values, placed.view_mut::<Q>(), Default::default())
            })?;
        }
        let codes = self.watched(placed.codes)?;
        Ok(PlacedFp8 { codes, scales: self.watched(placed.scales)?, shape, scheme })
    }

    fn plan_of(&mut self, routing: Option<&Routing>) -> Outcome<Option<Plan>> {
        routing.map(|routing| self.make_plan(routing)).transpose()
    }

    fn quantize_forms<const N: usize>(
        &mut self,
        input: Input<'_>,
        forms: [Form; N],
    ) -> Outcome<[Fp8; N]> {
        let stack = input.stack;
        let plan = self.plan_of(input.stop_at)?;
        let mut outputs = Vec::new();
        for (form, name) in forms.into_iter().zip(["out", "out_transposed"]) {
            let [rows, cols] = input.member_codes(form);
            outputs.push(self.named(name).fp8_output([stack.count() * rows, cols], form, stack)?);
        }
        let options = plan.iter().fold(QuantizeOptions::default(), QuantizeOptions::stop_at);
        let options = if input.pad_to_8 { options.pad_to_8() } else { options };
        let options = if forms[0].transposed { options.transposed() } else { options };

        // How the input is cut into allocations, and what each of them holds.
        let (pieces, each) = match stack {
            Stack::List(_) => (stack, Stack::Single),
            _ => (Stack::Single, stack),
        };
        let is_list = pieces != Stack::Single;
        let name = |i: usize| if is_list { format!("matrices[{i}]") } else { "x".into() };
        let mut call = Call { outputs: &mut outputs, options, is_list };
        let parts = pieces.members(input.x);
        if let Some((scales, form)) = input.scales {
            let parts = parts.into_iter().zip(pieces.members(scales)).enumerate();
            let x = parts.map(|(i, (codes, scales))| {
                self.named(name(i)).fp8_input(&Fp8 { codes, scales }, form, each)
            });
            let x = x.collect::<Outcome<Vec<_>>>()?;
            self.call(|ctx| {
                typed!(fp8 X = form.dtype => {
                    call.run(ctx, x.iter().map(|x| x.view::<X>().into()).collect())
                })
            })?;
        } else {
            let x = parts.iter().enumerate().map(|(i, x)| self.named(name(i)).input(x));
            let x = x.collect::<Outcome<Vec<_>>>()?;
            self.call(|ctx| {
                typed!(float X = input.x.dtype => {
                    call.run(ctx, x.iter().map(|x| x.view::<X>().into()).collect())
                })
            })?;
        }
        let outputs = outputs.iter().map(PlacedFp8::read).collect::<Outcome<Vec<_>>>()?;
        Ok(std::array::from_fn(|i| outputs[i].clone()))
    }
}

/// A call of `quantize`, `quantize_stack` or `quantize_both`, but for its input.
struct Call<'a> {
    outputs: &'a mut [PlacedFp8],
    options: QuantizeOptions<'a>,
    is_list: bool,
}

impl Call<'_> {
    fn run<X: Element>(&mut self, ctx: &Context, x: Vec<Operand<'_, X>>) -> fused_moe::Result<()> {
        let Self { ref mut outputs, options, is_list } = *self;
        typed!(fp8 Q = outputs[0].codes.dtype => match outputs {
            [out] if is_list => ops::quantize_stack(ctx, x, out.view_mut::<Q>(), options),
            [out] => ops::quantize(ctx, x[0], out.view_mut::<Q>(), options),
            [out, transposed] if !is_list => {
                ops::quantize_both(ctx, x[0], out.view_mut::<Q>(), transposed.view_mut(), options)
            }
            _ => panic!("no op writes two forms of a list"),
        })
    }
}

impl Quantizing for Stage<'_> {
    fn quantize_to(&mut self, input: Input<'_>, form: Form) -> Outcome<Fp8> {
        self.quantize_forms(input, [form]).map(|[out]| out)
    }

    fn quantize_both(&mut self, input: Input<'_>, forms: [Form; 2]) -> Outcome<[Fp8; 2]> {
        self.quantize_forms(input, forms)
    }

    fn dequantize_from(&mut self, input: Input<'_>, to: DType) -> Outcome<Array> {
        let (scales, form) = input.scales.expect("an input with scales");
        let x = Fp8 { codes: input.x.clone(), scales: scales.clone() };
        let x = self.named("x").fp8_input(&x, form, input.stack)?;
        let mut out = self.named("out").output(to, input.x.shape())?;
        let plan = self.plan_of(input.stop_at)?;
        let options = plan.iter().fold(DequantizeOptions::default(), DequantizeOptions::stop_at);
        self.call(|ctx| {
            typed!(fp8 Q = form.dtype, float Out = to => {
                ops::dequantize(ctx, x.view::<Q>(), out.view_mut::<Out>(), options)
            })
        })?;
        out.read()
    }

    fn unzip_to(
        &mut self,
        x: &Fp8,
        [from, to]: [Form; 2],
        routing: &Routing,
        rows: &Rows,
    ) -> Outcome<Fp8> {
        let mut out =
            self.named("out").fp8_output([rows.count(), x.codes.cols], to, Stack::Single)?;
        let x = self.named("x").fp8_input(x, from, Stack::Single)?;
        let plan = self.make_plan(routing)?;
        let rows = select(&plan, rows)?;
        self.call(|ctx| {
            typed!(fp8 Q = to.dtype => {
                ops::unzip(ctx, x.view::<Q>(), rows, out.view_mut::<Q>())
            })
        })?;
        out.read()
    }

    fn quantize_unzip(
        &mut self,
        x: &Array,
        form: Form,
        routing: &Routing,
        rows: &Rows,
    ) -> Outcome<Fp8> {
        let mut out = self.named("out").fp8_output([rows.count(), x.cols], form, Stack::Single)?;
        let x = self.named("x").input(x)?;
        let plan = self.make_plan(routing)?;
        let rows = select(&plan, rows)?;
        self.call(|ctx| {
            typed!(float X = x.dtype, fp8 Q = form.dtype => {
                ops::quantize_unzip(ctx, x.view::<X>(), rows, out.view_mut::<Q>())
            })
        })?;
        out.read()
    }

    fn swiglu_to(
        &mut self,
        input: Gated<'_>,
        form: Form,
        stop_at: Option<&Routing>,
    ) -> Outcome<Fp8> {
        let shape = form.stored([input.x.rows(), input.x.cols / 2]);
        let mut out = self.named("out").fp8_output(shape, form, Stack::Single)?;
        let plan = self.plan_of(stop_at)?;
        let x = self.gate_up("x", input.x, Self::input)?;
        let options = self.swiglu_options(Gated { stop_at: None, ..input })?;
        let options = plan.iter().fold(options.get(), SwigluOptions::stop_at);
        let options = if form.transposed { options.transposed() } else { options };
        self.call(|ctx| {
            typed!(float X = input.x.dtype, fp8 Q = form.dtype => {
                ops::swiglu(ctx, x.view::<X>(), out.view_mut::<Q>(), options)
            })
        })?;
        out.read()
    }
}
